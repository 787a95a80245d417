"""Comparisons, selection, and logical and bitwise ops."""

import numpy as np

from probes.dtypes import ALL, INTS, NUMBERS
from probes.ops.record import Form, Op, data, given, mask

_COMPARED = {"x": given([0, 1.5, 2, 3.25, 1, 0]), "y": given([0, 2.5, 1, 3.25, 0, 4])}
_PAIR = {"x": data(4, 6, low=-8, high=8), "y": data(4, 6, low=-8, high=8)}
_ODD = {"x": given([1.5, np.nan, np.inf, -np.inf, 0])}
_BOOL = ("bool",)

OPS = [
    Op("where", {"keep": mask(4, 6), **_PAIR}, np.where, "torch.where(keep, x, y)", "Where(keep, x, y)", ALL),
    Op(
        "masked_fill",
        {"x": data(4, 6), "drop": mask(6)},
        lambda x, drop: np.where(drop, 5, x),
        "x.masked_fill(drop, 5)",
        "Where(drop, const(5), x)",
        NUMBERS,
    ),
    Op("equal", _COMPARED, np.equal, "x == y", "Equal(x, y)", ALL),
    Op("greater", _COMPARED, np.greater, "x > y", "Greater(x, y)", NUMBERS),
    Op("greater_equal", _COMPARED, np.greater_equal, "x >= y", "GreaterOrEqual(x, y)", NUMBERS),
    Op("less", _COMPARED, np.less, "x < y", "Less(x, y)", NUMBERS),
    Op("less_equal", _COMPARED, np.less_equal, "x <= y", "LessOrEqual(x, y)", NUMBERS),
    Op("isnan", _ODD, np.isnan, "torch.isnan(x)", "IsNaN(x)"),
    Op(
        "isinf",
        _ODD,
        np.isinf,
        "torch.isinf(x)",
        "IsInf(x)",
        opset=20,
        rewrite=Form("a comparison with infinity", "x.abs() == float('inf')", "Equal(Abs(x), float('inf'))"),
    ),
    Op("logical_and", _PAIR, np.logical_and, "torch.logical_and(x, y)", "And(x, y)", _BOOL),
    Op("logical_or", _PAIR, np.logical_or, "torch.logical_or(x, y)", "Or(x, y)", _BOOL),
    Op("logical_xor", _PAIR, np.logical_xor, "torch.logical_xor(x, y)", "Xor(x, y)", _BOOL),
    Op("logical_not", {"x": data(4, 6)}, np.logical_not, "torch.logical_not(x)", "Not(x)", _BOOL),
    Op("bitwise_and", _PAIR, np.bitwise_and, "x & y", "BitwiseAnd(x, y)", INTS, opset=18),
    Op("bitwise_or", _PAIR, np.bitwise_or, "x | y", "BitwiseOr(x, y)", INTS, opset=18),
    Op("bitwise_xor", _PAIR, np.bitwise_xor, "x ^ y", "BitwiseXor(x, y)", INTS, opset=18),
    Op(
        "right_shift",
        {"x": data(4, 6, low=0, high=60), "y": data(6, low=0)},
        np.right_shift,
        "x >> y",
        "BitShift(x, y, direction='RIGHT')",
        INTS,
    ),
]
