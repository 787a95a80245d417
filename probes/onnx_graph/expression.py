"""Turn a record's ``onnx`` expression into a model.

``Conv(x, w, pads=[1, 1, 1, 1])`` is a node: arguments are its inputs and keywords its attributes.
``ms.Gelu(x)`` is in the com.microsoft domain, and ``outputs=2`` gives a node two outputs.
Among the inputs, ``None`` is an omitted one, integers and lists of them are int64 constants,
a float is a constant in the cell's dtype, and ``const(values, dtype)`` is any other constant.
Name a value that is used twice with ``:=``.
"""

from __future__ import annotations

import re
from functools import lru_cache, partial
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from probes.case import WEIGHT_LEVELS, Case, quantization_step, round_to
from probes.dtypes import FLOAT8
from probes.onnx_graph import wire
from probes.onnx_graph.types import code_of
from probes.ops.record import INT4_BLOCK, INT4_STEP

MICROSOFT = "com.microsoft"
#: Many ops admit bfloat16 only from this opset on.
BFLOAT16_OPSET = 22
#: Values in these are fed and read as float32.
_NOT_IN_NUMPY = ("bfloat16", *FLOAT8)
_NODE = re.compile(r"(ms\.)?\b([A-Z]\w+)\(")


class Value(NamedTuple):
    name: str


@lru_cache(maxsize=None)
def op_types(expression: str) -> tuple[tuple[str, str], ...]:
    """The (domain, op type) of each node, in the order in which they are written."""
    return tuple((MICROSOFT if prefix else "", name) for prefix, name in _NODE.findall(expression))


@lru_cache(maxsize=None)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<onnx expression>", "eval")


class _Builder:
    def __init__(self, case: Case, opset: int) -> None:
        self.case = case
        self.opsets = {"": opset}
        self.nodes: list[bytes] = []
        self.constants: list[bytes] = []
        self.inputs: list[bytes] = []
        #: ONNX has no product of 8-bit floats. Models quantize to them, and a runtime may fuse that.
        self._is_float8_qdq = case.dtype in FLOAT8 and case.op.quantize

    def const(self, values: Any, dtype: str | None = None) -> Value:
        dtype = dtype or self.case.dtype
        return self._stored(round_to(np.asarray(values), dtype), dtype)

    def _stored(self, values: np.ndarray, dtype: str) -> Value:
        name = f"c{len(self.constants)}"
        self.constants.append(wire.tensor(name, values, dtype))
        return Value(name)

    def node(self, domain: str, op_type: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        self.opsets.setdefault(domain, 1)
        names = [self._name_of(value) for value in inputs]
        results = [f"v{len(self.nodes)}_{position}" for position in range(outputs)]
        self.nodes.append(wire.node(op_type, domain, names, results, attributes))
        return Value(results[0]) if outputs == 1 else tuple(map(Value, results))

    def _name_of(self, value: Any) -> str:
        if value is None:
            return ""
        if isinstance(value, Value):
            return value.name
        return self.const(value, None if np.asarray(value).dtype.kind == "f" else "int64").name

    def input(self, name: str) -> Value:
        values, dtype = self.case.inputs[name], self.case.input_dtypes[name]
        quantized = self.case.quantized and dtype == "float32"
        if name not in self.case.feeds:
            return self._quantized_weight(values) if quantized else self._weight(values, dtype)
        self.inputs.append(wire.value_info(name, values.dtype.name, values.shape))
        if self._is_float8_qdq:
            return self._through(Value(name), self.const(1, "float32"), self.const(0))
        if dtype in _NOT_IN_NUMPY:
            return self.node("", "Cast", Value(name), to=code_of(dtype))
        return self._requantized(Value(name), values) if quantized else Value(name)

    def output(self, value: Value, expected: np.ndarray) -> bytes:
        if self.case.quantized:
            value = self._requantized(value, expected)
        elif self.case.dtype in _NOT_IN_NUMPY and expected.dtype.kind == "f" and not self._is_float8_qdq:
            value = self.node("", "Cast", value, to=code_of("float32"))
        return wire.value_info(value.name)

    def _requantized(self, value: Value, values: np.ndarray) -> Value:
        return self._through(value, self.const(quantization_step(values)), self.const(128, "uint8"))

    def _through(self, value: Value, scale: Value, zero: Value) -> Value:
        return self.node("", "DequantizeLinear", self.node("", "QuantizeLinear", value, scale, zero), scale, zero)

    def _weight(self, values: np.ndarray, dtype: str) -> Value:
        if self._is_float8_qdq:
            return self.node("", "DequantizeLinear", self.const(values), self.const(1, "float32"))
        if self.case.asked != "int4":
            return self.const(values, dtype)
        axis = int(np.argmax(values.shape))
        blocks = [size // INT4_BLOCK if position == axis else size for position, size in enumerate(values.shape)]
        stored, scales = self._stored(values / INT4_STEP, "int4"), self.const(np.full(blocks, INT4_STEP))
        return self.node("", "DequantizeLinear", stored, scales, axis=axis, block_size=INT4_BLOCK)

    def _quantized_weight(self, values: np.ndarray) -> Value:
        step, dtype = quantization_step(values, WEIGHT_LEVELS), "int8"
        if values.ndim == 1:  # a bias: int32, on the grid of the input times the weight
            x, w = list(self.case.inputs.values())[:2]
            step, dtype = quantization_step(x) * quantization_step(w, WEIGHT_LEVELS), "int32"
        stored = self.const(np.round(values / step), dtype)
        return self.node("", "DequantizeLinear", stored, self.const(step), self.const(0, dtype))


def build(case: Case, opset: int = 0) -> bytes:
    """The serialized model. Its inputs are ``case.feeds``; a quantized case comes in QDQ form."""
    assert case.onnx is not None
    builder = _Builder(case, max(opset, case.opset))
    microsoft = SimpleNamespace()
    names: dict[str, Any] = {"ms": microsoft, "const": builder.const}
    for domain, op_type in op_types(case.onnx):
        (vars(microsoft) if domain else names)[op_type] = partial(builder.node, domain, op_type)
    names.update({name: builder.input(name) for name in case.inputs})
    result = eval(_compiled(case.onnx), names)
    values = [result] if isinstance(result, Value) else result
    if len(values) != len(case.outputs):
        raise ValueError(f"the ONNX form gives {len(values)} outputs, and the reference {len(case.outputs)}")
    outputs = [builder.output(value, expected) for value, expected in zip(values, case.outputs)]
    return wire.model(wire.graph(builder.nodes, builder.constants, builder.inputs, outputs), builder.opsets)
