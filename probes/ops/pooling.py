"""Pooling."""

import numpy as np

from probes.dtypes import FLOATS
from probes.ops.record import Form, Op, data, given
from probes.reference.arrays import put
from probes.reference.windows import adaptive_pool, pool

_SHAPES = {1: (1, 2, 8), 2: (1, 2, 4, 4), 3: (1, 1, 4, 4, 4)}
_IMAGE = {"x": data(*_SHAPES[2])}
_UNEVEN = {"x": data(1, 2, 5, 5)}


def _window(rank: int) -> str:
    return f"kernel_shape={[2] * rank}, strides={[2] * rank}"


def _max(rank: int) -> Op:
    return Op(
        f"max_pool{rank}d",
        {"x": data(*_SHAPES[rank])},
        lambda x: pool(x, np.max),
        f"F.max_pool{rank}d(x, 2)",
        f"MaxPool(x, {_window(rank)})",
        (*FLOATS, "int8", "uint8"),
    )


def _average(rank: int) -> Op:
    halves = [size for length in _SHAPES[rank][2:] for size in (length // 2, 2)]
    means = f"x.reshape(1, -1, *{halves}).mean({tuple(range(3, 2 + 2 * rank, 2))})"
    return Op(
        f"avg_pool{rank}d",
        {"x": data(*_SHAPES[rank])},
        lambda x: pool(x, np.mean),
        f"F.avg_pool{rank}d(x, 2)",
        f"AveragePool(x, {_window(rank)})",
        rewrite=Form("a reshape and a mean", means),
    )


OPS = [
    *map(_max, (2, 1, 3)),
    *map(_average, (2, 1, 3)),
    Op(
        "global_avg_pool",
        _IMAGE,
        lambda x: x.mean((2, 3), keepdims=True),
        "F.adaptive_avg_pool2d(x, 1)",
        "GlobalAveragePool(x)",
    ),
    Op("global_max_pool", _IMAGE, lambda x: x.max((2, 3), keepdims=True), onnx="GlobalMaxPool(x)"),
    Op("adaptive_avg_pool2d", _UNEVEN, lambda x: adaptive_pool(x, np.mean, 3), "F.adaptive_avg_pool2d(x, 3)"),
    Op("adaptive_max_pool2d", _UNEVEN, lambda x: adaptive_pool(x, np.max, 3), "F.adaptive_max_pool2d(x, 3)"),
    Op("lp_pool2d", _IMAGE, lambda x: np.sqrt(pool(x * x, np.sum)), "F.lp_pool2d(x, 2, 2)", f"LpPool(x, {_window(2)})"),
    Op(
        "max_unpool2d",
        {"x": data(1, 1, 2, 2), "at": given([[[[1, 6], [12, 11]]]], "int64")},
        lambda x, at: put(np.zeros(16), at, x).reshape(1, 1, 4, 4),
        "F.max_unpool2d(x, at, 2)",
        f"MaxUnpool(x, at, {_window(2)})",
        free_axes=(),
    ),
]
