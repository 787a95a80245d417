"""The few ONNX protobuf messages that a probe needs, written as bytes. Field numbers: onnx.proto."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

ELEMENT_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "bfloat16": 16,
}


@lru_cache(maxsize=1024)
def _varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    out = bytearray()
    while number >= 0x80:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes(out) + bytes((number,))


def _field(number: int, value: int | float | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    payload = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def _repeated(number: int, values: Iterable[int | float | str | bytes]) -> bytes:
    return b"".join([_field(number, value) for value in values])


def tensor(name: str, values: np.ndarray, dtype: str) -> bytes:
    if dtype == "bfloat16":
        raw = (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    else:
        raw = values.astype(np.dtype(dtype).newbyteorder("<")).tobytes()
    return _repeated(1, values.shape) + _field(2, ELEMENT_TYPES[dtype]) + _field(8, name) + _field(9, raw)


@lru_cache(maxsize=1024)
def value_info(name: str, dtype: str | None = None, shape: tuple[int, ...] = ()) -> bytes:
    if dtype is None:
        return _field(1, name)
    dims = _repeated(1, [_field(1, size) for size in shape])
    return _field(1, name) + _field(2, _field(1, _field(1, ELEMENT_TYPES[dtype]) + _field(2, dims)))


#: For each Python type: the field and the AttributeType of one value, and of a list of them.
_ATTRIBUTES = {float: (2, 1, 7, 6), int: (3, 2, 8, 7), str: (4, 3, 9, 8)}


def _attribute(name: str, value: Any) -> bytes:
    if isinstance(value, list):
        _, _, number, kind = _ATTRIBUTES[type(value[0])]
        return _field(1, name) + _repeated(number, value) + _field(20, kind)
    number, kind, _, _ = _ATTRIBUTES[type(value)]
    return _field(1, name) + _field(number, value) + _field(20, kind)


def node(
    op_type: str, domain: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, Any]
) -> bytes:
    ends = _repeated(1, inputs) + _repeated(2, outputs)
    settings = _repeated(5, [_attribute(*item) for item in attributes.items()])
    return ends + _field(3, f"{op_type}_{outputs[0]}") + _field(4, op_type) + settings + _field(7, domain)


def graph(nodes: list[bytes], constants: list[bytes], inputs: list[bytes], outputs: list[bytes]) -> bytes:
    return (
        _repeated(1, nodes)
        + _field(2, "probe")
        + _repeated(5, constants)
        + _repeated(11, inputs)
        + _repeated(12, outputs)
    )


def lowest_ir_version(opset: int) -> int:
    """The IR version that came with an opset. Old runtimes refuse a newer one than they know."""
    return next((ir for first, ir in ((25, 13), (24, 12), (23, 11), (21, 10), (19, 9)) if opset >= first), 8)


def model(body: bytes, opsets: Mapping[str, int]) -> bytes:
    imports = [_field(1, domain) + _field(2, version) for domain, version in opsets.items()]
    return _field(1, lowest_ir_version(opsets[""])) + _field(7, body) + _repeated(8, imports)
