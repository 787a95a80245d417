"""Reductions, scans and sorting."""

import numpy as np

from probes.dtypes import FLOATS, INTS, NUMBERS, WIDE_INTS
from probes.ops.record import Op, data, distinct, given

_X = {"x": data(4, 5)}
_NO_TIES = {"x": distinct(4, 5)}
_REPEATS = {"x": given([3, 1, 0, 3, 2, 1, 3])}
_FLAGS = {"x": given([[0, 0, 0], [0, 1, 0], [1, 1, 1]])}
_SUMS = (*FLOATS, *WIDE_INTS)
_ROWS = "axes=[1], keepdims=0"

OPS = [
    Op("sum", _X, lambda x: x.sum(1), "x.sum(1)", "ReduceSum(x, [1], keepdims=0)", _SUMS),
    Op("mean", _X, lambda x: x.mean(1), "x.mean(1)", f"ReduceMean(x, {_ROWS})"),
    Op("prod", _X, lambda x: x.prod(1), "x.prod(1)", f"ReduceProd(x, {_ROWS})", _SUMS),
    Op("amax", _X, lambda x: x.max(1), "x.amax(1)", f"ReduceMax(x, {_ROWS})", NUMBERS),
    Op("amin", _X, lambda x: x.min(1), "x.amin(1)", f"ReduceMin(x, {_ROWS})", NUMBERS),
    Op(
        "argmax",
        _NO_TIES,
        lambda x: x.argmax(1),
        "x.argmax(1)",
        "ArgMax(x, axis=1, keepdims=0)",
        NUMBERS,
        free_axes=(0,),
    ),
    Op(
        "argmin",
        _NO_TIES,
        lambda x: x.argmin(1),
        "x.argmin(1)",
        "ArgMin(x, axis=1, keepdims=0)",
        NUMBERS,
        free_axes=(0,),
    ),
    Op("var", _X, lambda x: x.var(1, ddof=1), "x.var(1)"),
    Op("std", _X, lambda x: x.std(1, ddof=1), "x.std(1)"),
    Op("logsumexp", _X, lambda x: np.log(np.exp(x).sum(1)), "x.logsumexp(1)", f"ReduceLogSumExp(x, {_ROWS})"),
    Op("l1_norm", _X, lambda x: np.abs(x).sum(1), "x.norm(1, 1)", f"ReduceL1(x, {_ROWS})"),
    Op("l2_norm", _X, lambda x: np.linalg.norm(x, axis=1), "x.norm(2, 1)", f"ReduceL2(x, {_ROWS})"),
    Op("sum_of_squares", _X, lambda x: (x * x).sum(1), onnx=f"ReduceSumSquare(x, {_ROWS})", dtypes=_SUMS),
    Op("any", _FLAGS, lambda x: x.any(1), "x.any(1)", "ReduceMax(x, [1], keepdims=0)", ("bool",), opset=20),
    Op("all", _FLAGS, lambda x: x.all(1), "x.all(1)", "ReduceMin(x, [1], keepdims=0)", ("bool",), opset=20),
    Op(
        "count_nonzero",
        _FLAGS,
        lambda x: np.count_nonzero(x, 1),
        "torch.count_nonzero(x, 1)",
        dtypes=(*NUMBERS, "bool"),
    ),
    Op("cumsum", _X, lambda x: x.cumsum(1), "x.cumsum(1)", "CumSum(x, 1)", _SUMS),
    Op("cumprod", _X, lambda x: x.cumprod(1), "x.cumprod(1)", dtypes=_SUMS),
    Op("cummax", _X, lambda x: np.maximum.accumulate(x, 1), "x.cummax(1)[0]", dtypes=NUMBERS),
    Op("median", _X, lambda x: np.sort(x)[:, x.shape[1] // 2], "x.median(1)[0]", dtypes=NUMBERS),
    Op("quantile", _X, lambda x: np.quantile(x, 0.375, axis=1), "x.quantile(0.375, 1)"),
    Op("nanquantile", _X, lambda x: np.nanquantile(x, 0.375, axis=1), "x.nanquantile(0.375, 1)"),
    Op(
        "topk",
        _NO_TIES,
        lambda x: (-np.sort(-x)[:, :2], np.argsort(-x)[:, :2]),
        "x.topk(2)",
        "TopK(x, [2], outputs=2)",
        NUMBERS,
        free_axes=(0,),
    ),
    Op(
        "sort",
        _NO_TIES,
        lambda x: (np.sort(x), np.argsort(x)),
        "x.sort()",
        "TopK(x, [5], largest=0, outputs=2)",
        NUMBERS,
        free_axes=(0,),
    ),
    Op("unique", _REPEATS, np.unique, "torch.unique(x)", "Unique(x)", NUMBERS, gradients=()),
    Op("bincount", _REPEATS, np.bincount, "torch.bincount(x)", dtypes=INTS, takes_large_values=False),
]
