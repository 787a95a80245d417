"""The few ONNX protobuf messages that a probe needs, written as bytes. Field numbers: onnx.proto."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from probes import dtypes, float8
from probes.onnx_graph.types import code_of


def _varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    out = bytearray()
    while number >= 0x80:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes(out) + bytes((number,))


def _field(number: int, value: int | float | str | bytes) -> bytes:
    if type(value) is bytes and number < 16 and len(value) < 0x80:  # most fields: a byte each for key and length
        return bytes((number << 3 | 2, len(value))) + value
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    payload = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def _repeated(number: int, values: Iterable[int | float | str | bytes]) -> bytes:
    return b"".join([_field(number, value) for value in values])


def stored_tensor(name: str, dtype: str, shape: Sequence[int], data: bytes) -> bytes:
    return _repeated(1, shape) + _field(2, code_of(dtype)) + _field(8, name) + _field(9, data)


def tensor(name: str, values: np.ndarray, dtype: str) -> bytes:
    if dtype == "bfloat16":
        raw = (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    elif dtype in dtypes.FLOAT8:
        raw = float8.encode(values, dtype).tobytes()
    elif dtype == "int4":  # two in a byte, the first in the low half
        halves = values.astype(np.int8).view(np.uint8).ravel() & 15
        raw = (halves[::2] | halves[1::2] << 4).tobytes()
    else:
        raw = values.astype(np.dtype(dtype).newbyteorder("<")).tobytes()
    return stored_tensor(name, dtype, values.shape, raw)


def type_proto(text: str, shape: Sequence[int] | None = None) -> bytes:
    """Of a type as ``types`` spells it. Without a shape, any shape fits."""
    kind, _, inner = text.partition("(")
    if inner:
        return _field(4 if kind == "seq" else 9, _field(1, type_proto(inner[:-1])))
    dims = b"" if shape is None else _field(2, _repeated(1, [_field(1, size) for size in shape]))
    return _field(1, _field(1, code_of(text)) + dims)


def value_info(name: str, dtype: str | None = None, shape: Sequence[int] | None = None) -> bytes:
    return _field(1, name) if dtype is None else _field(1, name) + _field(2, type_proto(dtype, shape))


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
    values = _repeated(5, constants) + _repeated(11, inputs) + _repeated(12, outputs)
    return _repeated(1, nodes) + _field(2, "probe") + values


def lowest_ir_version(opset: int) -> int:
    """The IR version that came with an opset. Old runtimes refuse a newer one than they know."""
    return next((ir for first, ir in ((25, 13), (24, 12), (23, 11), (21, 10), (19, 9)) if opset >= first), 8)


def model(body: bytes, opsets: Mapping[str, int], ir_version: int = 0) -> bytes:
    imports = [_field(1, domain) + _field(2, version) for domain, version in opsets.items()]
    return _field(1, ir_version or lowest_ir_version(opsets[""])) + _field(7, body) + _repeated(8, imports)
