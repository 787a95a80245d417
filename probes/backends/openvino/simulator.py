"""An OpenVINO model whose ``FakeQuantize`` ops can be switched off, a layer at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from probes.api.recipes import Layer
from probes.backends.openvino import graphs, models, runtime
from probes.backends.openvino.runner import api, in_order, input_names, to_array
from probes.runtime.sensitivity import WORK_OF_A_VALUE

ops: Any = import_module(f"{api.__name__}.opset9")
#: They hand rounded values on as they are.
_MOVING = (
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Concat", "Split", "VariadicSplit", "Slice", "StridedSlice"),
    *("Broadcast", "Convert", "Pad", "MaxPool"),
)


def _input_axis(product: Any) -> int:
    """Of a product's second operand."""
    return -1 if product.get_attributes()["transpose_b"] else -2


def with_rounded_weights(model: Any) -> Any:
    """As ``compress_weights`` rounds them: to 8 bits, with a range for each output channel or row of a table."""
    for op in graphs.weighted_ops(model):
        weight = graphs.weight_port(op).get_source_output()
        first = 2 if op.get_type_name() == "GroupConvolution" else 1
        axes = [_input_axis(op)] if op.get_type_name() == graphs.PRODUCT else range(first, len(weight.get_shape()))
        low, high = (reduce(weight, np.array(axes), True) for reduce in (ops.reduce_min, ops.reduce_max))
        graphs.weight_port(op).replace_source_output(ops.fake_quantize(weight, low, high, low, high, 256).output(0))
    return model


def _readers(op: Any) -> list[Any]:
    """The ops that compute with its result."""
    found = []
    for reader in (port.get_node() for output in op.outputs() for port in output.get_target_inputs()):
        if reader.get_type_name() in _MOVING:
            found += _readers(reader)
        elif reader.get_type_name() not in ("ShapeOf", "Result", "FakeQuantize"):
            found.append(reader)
    return found


def _layers(model: Any) -> list[tuple[list[Any], dict[str, Any]]]:
    """The quantizers of each, and its ops by name. Ops that share a quantizer are rounded together or not at all."""
    found: list[tuple[list[Any], dict[str, Any]]] = []
    for quantizer in (op for op in model.get_ordered_ops() if op.get_type_name() == "FakeQuantize"):
        quantizers, readers = [quantizer], {op.get_friendly_name(): op for op in _readers(quantizer)}
        others = []
        for layer in found:
            if readers.keys().isdisjoint(layer[1]):
                others.append(layer)
            else:
                quantizers, readers = [*layer[0], *quantizers], {**layer[1], **readers}
        found = [*others, (quantizers, readers)] if readers else others
    return found


def _work_of_a_value(op: Any, second_shape: Sequence[int]) -> int:
    if op.get_type_name() == graphs.PRODUCT and len(second_shape) > 1:
        return second_shape[_input_axis(op)]
    if op.get_type_name() in graphs.CONVOLUTIONS:
        return math.prod(second_shape[2 if op.get_type_name() == "GroupConvolution" else 1 :])
    return WORK_OF_A_VALUE


class OpenVinoSimulator:
    def __init__(self, model: Any) -> None:
        self._outputs, self._layers = models.signature(model).outputs, _layers(model)
        self._inputs = input_names(model)
        weighted = graphs.weighted_ops(model)
        self._weights = {op.get_friendly_name(): math.prod(graphs.weight_port(op).get_shape()) for op in weighted}
        switches, shapes = [ops.parameter([], api.Type.boolean) for _ in self._layers], []
        for switch, (quantizers, readers) in zip(switches, self._layers):
            for quantizer in quantizers:
                ports = quantizer.output(0).get_target_inputs()
                either = ops.select(switch, quantizer, quantizer.input_value(0))
                for port in ports:
                    port.replace_source_output(either.output(0))
            for op in readers.values():
                second = op.input_value(min(1, op.get_input_size() - 1))
                shapes += [ops.result(ops.shape_of(value)) for value in (op.output(0), second)]
        switched = api.Model([*model.get_results(), *shapes], [*model.get_parameters(), *switches])
        config = {"INFERENCE_PRECISION_HINT": "f32", "LP_TRANSFORMS_MODE": "NO"}
        self._request = runtime.core().compile_model(switched, "CPU", config).create_infer_request()

    def _all_outputs(self, feeds: Mapping[str, Any], rounding: Sequence[int]) -> list[np.ndarray]:
        switches = [np.array(position in rounding) for position in range(len(self._layers))]
        self._request.infer([*in_order(self._inputs, feeds), *switches])
        return [to_array(tensor) for tensor in self._request.output_tensors]

    def layers(self, feeds: Mapping[str, Any]) -> list[Layer]:
        shapes, found = (shape.tolist() for shape in self._all_outputs(feeds, ())[len(self._outputs) :]), []
        for _, readers in self._layers:
            work = sum(math.prod(next(shapes)) * _work_of_a_value(op, next(shapes)) for op in readers.values())
            found.append(Layer(tuple(readers), work, sum(self._weights.get(name, 0) for name in readers)))
        return found

    def run(self, feeds: Mapping[str, Any], rounding: Sequence[int]) -> dict[str, np.ndarray]:
        return dict(zip(self._outputs, self._all_outputs(feeds, rounding)))
