"""Elementwise arithmetic."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from probes.dtypes import ALL, FLOATS, NUMBERS, SIGNED, WIDE_INTS
from probes.ops.record import Input, Op, data, given, positive, unit
from probes.reference import layers

_ANY, _POSITIVE, _UNIT = data(4, 6), positive(4, 6), unit(4, 6)
_PAIR = {"x": _ANY, "y": data(6)}
_TRIPLE = {**_PAIR, "z": unit(4, 6)}
#: Exact in every dtype and never a whole multiple, where rounding would move the quotient by one.
_DIVISION = {"x": given([7.5, 11.25, 5.5, 13.75, 9.5, 1.25]), "y": given([2.0, 3.0, 4.5, 5.0, 4.0, 3.5])}


def _unary(
    name: str, reference: Callable[..., Any], node: str | None, x: Input = _ANY, dtypes: tuple[str, ...] = FLOATS
) -> Op:
    return Op(name, {"x": x}, reference, f"torch.{name}(x)", node and f"{node}(x)", dtypes)


OPS = [
    Op("add", _PAIR, np.add, "x + y", "Add(x, y)", NUMBERS),
    Op("sub", {"x": data(4, 6, low=2, high=5), "y": data(6)}, np.subtract, "x - y", "Sub(x, y)", NUMBERS),
    Op("mul", _PAIR, np.multiply, "x * y", "Mul(x, y)", NUMBERS),
    Op("div", {"x": _ANY, "y": positive(6)}, np.divide, "x / y", "Div(x, y)"),
    Op("floor_divide", _DIVISION, np.floor_divide, "torch.floor_divide(x, y)", dtypes=NUMBERS, gradients=()),
    Op(
        "remainder",
        {**_DIVISION, "x": given([7, -11, 5, -13, 9, -1])},
        np.remainder,
        "torch.remainder(x, y)",
        "Mod(x, y)",
        SIGNED,
    ),
    Op("fmod", _DIVISION, np.fmod, "torch.fmod(x, y)", "Mod(x, y, fmod=1)", NUMBERS),
    Op("pow", {"x": _POSITIVE, "y": data(6, low=0, high=1.5)}, np.power, "x ** y", "Pow(x, y)", (*FLOATS, *WIDE_INTS)),
    Op("maximum", _PAIR, np.maximum, "torch.maximum(x, y)", "Max(x, y)", NUMBERS),
    Op("minimum", _PAIR, np.minimum, "torch.minimum(x, y)", "Min(x, y)", NUMBERS),
    Op(
        "clamp",
        {"x": data(4, 6, high=4)},
        lambda x: np.clip(x, 1, 3),
        "x.clamp(1, 3)",
        "Clip(x, const(1), const(3))",
        NUMBERS,
    ),
    Op("lerp", _TRIPLE, lambda x, y, z: x + z * (y - x), "torch.lerp(x, y, z)"),
    Op("addcmul", _TRIPLE, lambda x, y, z: x + y * z, "torch.addcmul(x, y, z)"),
    Op("atan2", _PAIR, np.arctan2, "torch.atan2(x, y)"),
    Op("logaddexp", _PAIR, np.logaddexp, "torch.logaddexp(x, y)"),
    Op(
        "nan_to_num",
        {"x": given([1.5, np.nan, np.inf, -np.inf])},
        lambda x: np.nan_to_num(x, nan=2, posinf=3, neginf=-3),
        "torch.nan_to_num(x, 2.0, 3.0, -3.0)",
    ),
    Op(
        "cast",
        {"x": _ANY},
        lambda x: np.trunc(x * 1.0).astype(np.int64),
        "x.to(torch.int32)",
        "Cast(x, to=6)",
        ALL,
        takes_large_values=False,
    ),
    _unary("neg", np.negative, "Neg", dtypes=(*FLOATS, *SIGNED)),
    _unary("abs", np.abs, "Abs", dtypes=NUMBERS),
    _unary("sign", np.sign, "Sign", dtypes=NUMBERS),
    _unary("floor", np.floor, "Floor"),
    _unary("ceil", np.ceil, "Ceil"),
    _unary("round", np.round, "Round"),
    _unary("trunc", np.trunc, None),
    _unary("sqrt", np.sqrt, "Sqrt", _POSITIVE),
    Op("rsqrt", {"x": _POSITIVE}, lambda x: x**-0.5, "torch.rsqrt(x)", "Reciprocal(Sqrt(x))"),
    _unary("reciprocal", np.reciprocal, "Reciprocal", _POSITIVE),
    _unary("exp", np.exp, "Exp"),
    _unary("expm1", np.expm1, None),
    _unary("log", np.log, "Log", _POSITIVE),
    _unary("log1p", np.log1p, None, _POSITIVE),
    _unary("log2", np.log2, None, _POSITIVE),
    _unary("log10", np.log10, None, _POSITIVE),
    _unary("sin", np.sin, "Sin"),
    _unary("cos", np.cos, "Cos"),
    _unary("tan", np.tan, "Tan", _UNIT),
    _unary("asin", np.arcsin, "Asin", _UNIT),
    _unary("acos", np.arccos, "Acos", _UNIT),
    _unary("atan", np.arctan, "Atan"),
    _unary("sinh", np.sinh, "Sinh"),
    _unary("cosh", np.cosh, "Cosh"),
    _unary("asinh", np.arcsinh, "Asinh"),
    _unary("acosh", np.arccosh, "Acosh", data(4, 6, low=1.5, high=4)),
    _unary("atanh", np.arctanh, "Atanh", _UNIT),
    _unary("erf", layers.erf, "Erf"),
    _unary("erfinv", layers.erfinv, None, _UNIT),
    _unary("lgamma", layers.lgamma, None, _POSITIVE),
]
