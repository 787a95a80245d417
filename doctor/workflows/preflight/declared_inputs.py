"""The inputs of an ONNX or OpenVINO model, from the live object or from its file."""

import os
import tempfile
from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import numpy as np

from doctor.models.spec import missing, resolve
from doctor.wording import gist
from doctor.workflows.preflight.input_checks import InputChecker
from matrix.errors import UsageError
from probes.api.errors import BackendError
from probes.api.models import ONNX, ModelFile
from probes.calibration.reading import is_instance
from probes.runtime.in_process import quietly

#: For a value: each node that passes it on, as its op, the size of its small constant if it has one, and its result.
Readers = Callable[[Any], Iterable[tuple[str, float | None, Any]]]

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


def _of_onnx_file(path: str) -> InputChecker:
    from onnx import numpy_helper

    from doctor.models.graphs import weights
    from doctor.models.model import open_onnx

    model = open_onnx(path)
    assert model.graph
    nodes = model.graph.nodes.values()
    stored = dict(weights.tensors(model.graph.proto.graph))

    def size(names: Iterable[str]) -> float | None:
        small = [stored[name] for name in names if name in stored and 0 < prod(stored[name].dims) <= _SMALL]
        known = [one for one in small if one.raw_data or one.float_data or one.int32_data]
        return next((float(np.abs(numpy_helper.to_array(one)).max()) for one in known), None)

    def readers(value: str) -> list[tuple[str, float | None, Any]]:
        found = [node for node in nodes if value in node.input and node.op_type.startswith(_PASSING)]
        return [(node.op_type, size(node.input), node.output[0]) for node in found]

    return InputChecker(model.inputs, {spec.name for spec in model.inputs if _rescales(spec.name, readers)})


def _of_onnx(model: Any) -> InputChecker:
    """Through a file that has the graph and none of the large weights."""
    outline = type(model)(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    for field in ("node", "input", "output"):
        getattr(outline.graph, field).extend(getattr(model.graph, field))
    for tensor in model.graph.initializer:
        if prod(tensor.dims) <= _SMALL and not tensor.external_data:
            outline.graph.initializer.append(tensor)
        else:
            outline.graph.initializer.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, "model.onnx"), "wb") as file:
            file.write(outline.SerializeToString())
        return _of_onnx_file(file.name)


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
    from probes.backends.openvino.models import inputs_of

    specs, rescaled = inputs_of(model), set()
    aliases: dict[Any, str] = {}
    for position, (port, spec) in enumerate(zip(model.inputs, specs, strict=True)):
        aliases.update(dict.fromkeys((position, *port.get_names()), spec.name))
        if hasattr(model, "get_ops") and _rescales(port, _openvino_readers):
            rescaled.add(spec.name)
    return InputChecker(specs, rescaled, aliases)


def _of_file(path: str) -> InputChecker:
    if not os.path.exists(os.path.expanduser(path)):
        raise missing(path)
    spec = resolve(path, trust=True)  # nothing is loaded
    if not isinstance(spec, ModelFile):
        raise UsageError(f"{path} is a torch model. Load it, and pass the module.")
    if spec.format == ONNX:
        return _of_onnx_file(spec.path)
    try:
        with quietly():
            from probes.backends.openvino.models import read

            return _of_openvino(read(spec.path))
    except (ImportError, BackendError) as error:
        raise UsageError(f"cannot read {path} with OpenVINO: {gist(str(error))}") from None


def is_declaring(model: object) -> bool:
    """An ONNX or OpenVINO model in memory."""
    from_openvino = any(kind.__module__.startswith("openvino") for kind in type(model).__mro__)
    return is_instance(model, "onnx", "ModelProto") or (from_openvino and hasattr(model, "inputs"))


def checker_for(model: object) -> InputChecker:
    if isinstance(model, str | os.PathLike):
        return _of_file(os.fspath(model))
    return _of_onnx(model) if is_instance(model, "onnx", "ModelProto") else _of_openvino(model)
