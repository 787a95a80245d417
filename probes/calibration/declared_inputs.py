"""The inputs of an ONNX or OpenVINO model, and which of them it scales down itself."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Any, Callable

import numpy as np

from probes.calibration.input_checks import InputChecker
from probes.calibration.reading import is_instance
from probes.onnx_graph.inputs import inputs_of

#: For a value: each node that passes it on, as its op, the size of its small constant if it has one, and its result.
Readers = Callable[[Any], "Iterable[tuple[str, float | None, Any]]"]

_PASSING = ("Cast", "Convert", "Transpose", "Reshape", "Identity", "Resize", "Interpolate", "Sub", "Add", "Mul", "Div")
_SMALL = 16
_MOST_STEPS = 6
_SHRINKS = 20


def _rescales(value: Any, readers: Readers, steps: int = _MOST_STEPS) -> bool:
    """The graph starts by dividing this value by something large, or by taking a byte's mean from it."""
    for op, constant, result in readers(value) if steps else ():
        factor = 1 / constant if constant and op.startswith("Mul") else constant or 0
        if (op[:3] in ("Mul", "Div", "Sub", "Add") and factor > _SHRINKS) or _rescales(result, readers, steps - 1):
            return True
    return False


def _of_onnx(graph: Any) -> InputChecker:
    from onnx import numpy_helper

    specs, stored = inputs_of(graph, graph.node), {tensor.name: tensor for tensor in graph.initializer}
    constants = [node for node in graph.node if node.op_type == "Constant" and node.output and node.attribute]
    stored.update({node.output[0]: node.attribute[0].t for node in constants})

    def size(names: Iterable[str]) -> float | None:
        small = [stored[name] for name in names if name in stored and 0 < prod(stored[name].dims) <= _SMALL]
        known = [one for one in small if one.raw_data or one.float_data or one.int32_data]
        return next((float(np.abs(numpy_helper.to_array(one)).max()) for one in known), None)

    def readers(value: str) -> list[tuple[str, float | None, Any]]:
        found = [node for node in graph.node if value in node.input and node.op_type.startswith(_PASSING)]
        return [(node.op_type, size(node.input), node.output[0]) for node in found]

    return InputChecker(specs, {spec.name for spec in specs if _rescales(spec.name, readers)})


def _openvino_constant(node: Any) -> float | None:
    """Also behind the conversion with which compressed weights are read."""
    given = [port.get_node() for port in node.input_values()]
    given += [one.input_value(0).get_node() for one in given if one.get_type_name() == "Convert"]
    small = [one for one in given if one.get_type_name() == "Constant" and 0 < prod(one.get_output_shape(0)) <= _SMALL]
    return next((float(np.abs(one.get_vector()).max()) for one in small), None)


def _openvino_readers(value: Any) -> list[tuple[str, float | None, Any]]:
    nodes = [port.get_node() for port in value.get_target_inputs()]
    passing = [node for node in nodes if node.get_type_name().startswith(_PASSING)]
    return [(node.get_type_name(), _openvino_constant(node), node.output(0)) for node in passing]


def _of_openvino(model: Any) -> InputChecker:
    from probes.backends.openvino import models

    specs, rescaled = models.inputs_of(model), set()
    aliases: dict[Any, str] = {}
    for position, (port, spec) in enumerate(zip(model.inputs, specs)):
        aliases.update(dict.fromkeys((position, *port.get_names()), spec.name))
        if hasattr(model, "get_ops") and _rescales(port, _openvino_readers):
            rescaled.add(spec.name)
    return InputChecker(specs, rescaled, aliases)


def is_declaring(model: object) -> bool:
    """An ONNX or OpenVINO model in memory."""
    from_openvino = any(kind.__module__.startswith("openvino") for kind in type(model).__mro__)
    return is_instance(model, "onnx", "ModelProto") or (from_openvino and hasattr(model, "inputs"))


def checker_for(model: Any) -> InputChecker:
    return _of_onnx(model.graph) if is_instance(model, "onnx", "ModelProto") else _of_openvino(model)
