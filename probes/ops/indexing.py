"""Reading and writing by index."""

import numpy as np

from probes.dtypes import ALL, NUMBERS
from probes.ops.record import Op, data, given, index, mask
from probes.reference.arrays import along_rows, put

_X = {"x": data(3, 5)}
_ONCE = {**_X, "at": given([[0, 3], [4, 1], [2, 0]], "int64"), "y": data(3, 2)}
_REPEATED = {**_ONCE, "at": given([[0, 0], [4, 1], [2, 2]], "int64")}
_POINTS = {**_X, "at": given([[0, 3], [2, 1], [1, 4]], "int64")}

OPS = [
    Op(
        "index_select",
        {**_X, "at": index(4, below=5)},
        lambda x, at: x[:, at],
        "x.index_select(1, at)",
        "Gather(x, at, axis=1)",
        ALL,
    ),
    Op(
        "gather",
        {**_X, "at": index(3, 2, below=5)},
        lambda x, at: x[along_rows(at)],
        "x.gather(1, at)",
        "GatherElements(x, at, axis=1)",
        ALL,
    ),
    Op("gather_nd", _POINTS, lambda x, at: x[tuple(at.T)], "x[at[:, 0], at[:, 1]]", "GatherND(x, at)", ALL),
    Op(
        "scatter",
        _ONCE,
        lambda x, at, y: put(x, along_rows(at), y),
        "x.scatter(1, at, y)",
        "ScatterElements(x, at, y, axis=1)",
        ALL,
    ),
    Op(
        "scatter_add",
        _REPEATED,
        lambda x, at, y: put(x, along_rows(at), y, np.add),
        "x.scatter_add(1, at, y)",
        "ScatterElements(x, at, y, axis=1, reduction='add')",
        NUMBERS,
    ),
    Op(
        "scatter_max",
        _REPEATED,
        lambda x, at, y: put(x, along_rows(at), y, np.maximum),
        "x.scatter_reduce(1, at, y, 'amax')",
        "ScatterElements(x, at, y, axis=1, reduction='max')",
        NUMBERS,
        opset=18,
    ),
    Op(
        "index_put",
        {**_POINTS, "y": data(3)},
        lambda x, at, y: put(x, tuple(at.T), y),
        "x.index_put((at[:, 0], at[:, 1]), y)",
        "ScatterND(x, at, y)",
        ALL,
    ),
    Op(
        "index_add",
        {**_X, "at": given([2, 2], "int64"), "y": data(2, 5)},
        lambda x, at, y: put(x, at, y, np.add),
        "x.index_add(0, at, y)",
        "ScatterND(x, Unsqueeze(at, [1]), y, reduction='add')",
        NUMBERS,
    ),
    Op(
        "masked_select",
        {"x": data(12), "keep": mask(12)},
        lambda x, keep: x[keep],
        "x.masked_select(keep)",
        "Compress(x, keep)",
        ALL,
    ),
    Op(
        "masked_scatter",
        {"x": data(8), "at": mask(8), "y": data(8)},
        lambda x, at, y: put(x, at, y[: at.sum()]),
        "x.masked_scatter(at, y)",
        dtypes=ALL,
    ),
    Op(
        "nonzero",
        {"x": given([[0, 1, 0], [2, 0, 3]])},
        lambda x: np.array(np.nonzero(x)),
        "x.nonzero().t()",
        "NonZero(x)",
        ALL,
    ),
    Op(
        "one_hot",
        {"x": given([2, 0, 3])},
        lambda x: np.eye(4, dtype=np.int64)[x],
        "F.one_hot(x, 4)",
        "OneHot(x, 4, [0, 1])",
        ("int64", "int32"),
        takes_large_values=False,
    ),
    Op(
        "searchsorted",
        {"x": given([1, 3, 5, 9]), "y": given([4, 0, 9, 10])},
        np.searchsorted,
        "torch.searchsorted(x, y)",
        dtypes=NUMBERS,
    ),
    Op(
        "arange",
        {"x": given(6)},
        lambda x: np.arange(1, x, 2),
        "torch.arange(1, x, 2, dtype=x.dtype, device=x.device)",
        "Range(const(1), x, const(2))",
        ("float64", "float32", "float16", "int64", "int32"),
        gradients=(),
        takes_large_values=False,
    ),
]
