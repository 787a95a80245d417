"""ONNX types as text: ``float32`` for a tensor, ``seq(float32)`` and ``optional(...)`` around one."""

from __future__ import annotations

import re

from probes.dtypes import FLOATS

#: In the order of TensorProto.DataType.
_NAMES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16"),
    *("float64", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn", "float8e4m3fnuz"),
    *("float8e5m2", "float8e5m2fnuz", "uint4", "int4", "float4e2m1", "float8e8m0", "uint2", "int2"),
)
#: Those that numpy has under the same name.
NUMPY = frozenset(_NAMES[1:16]) - {"string"}

_HOLDERS = {
    "bool": ("uint8", "int32", "int64"),
    "int8": ("int32", "int64"),
    "uint8": ("int32", "int64"),
    "int16": ("int32", "int64"),
    "uint16": ("int32", "int64"),
    "int32": ("int64",),
    "uint32": ("int64",),
    "float16": ("float32", "float64"),
    "bfloat16": ("float32", "float64"),
    "float32": ("float64",),
}


def name_of(code: int) -> str:
    return _NAMES[code] if 0 <= code < len(_NAMES) else f"type{code}"


def code_of(name: str) -> int:
    name = name.replace("float8_", "float8")
    return _NAMES.index(name) if name in _NAMES else 0


def from_schema(text: str) -> str:
    """``seq(tensor(float))`` becomes ``seq(float32)``."""
    names = {"float": "float32", "double": "float64"}
    return re.sub(r"(?<!_)tensor\((\w+)\)", lambda found: names.get(found[1], found[1]), text)


def holders(dtype: str) -> tuple[str, ...]:
    """The dtypes that hold every value of this one: first of its own kind, then floats for an integer."""
    floats = () if dtype in FLOATS or "64" in dtype else ("float64",) if "32" in dtype else ("float32",)
    return (*_HOLDERS[dtype], *floats) if dtype in _HOLDERS else ()
