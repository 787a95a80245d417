"""Read, save and describe whole models on OpenVINO."""

from __future__ import annotations

import os
from typing import Any

from probes import dtypes
from probes.api.errors import stage
from probes.api.models import Signature, TensorSpec
from probes.backends.openvino import runner, runtime


def read(path: str) -> Any:
    with stage("convert"):
        return runtime.core().read_model(path)


def save(model: Any, folder: str) -> str:
    """With ``serialize``, since ``save_model`` would compress the weights to float16."""
    path = os.path.join(folder, "model.xml")
    with stage("convert"):
        runner.api.serialize(model, path, os.path.join(folder, "model.bin"))
    return path


def _name(port: Any, position: int) -> str:
    return str(port.get_any_name()) if port.get_names() else f"port_{position}"


def inputs_of(model: Any) -> tuple[TensorSpec, ...]:
    """Of a model or a compiled one."""
    inputs = []
    for position, port in enumerate(model.inputs):
        shape, dtype = port.get_partial_shape(), dtypes.canonical(port.get_element_type().get_type_name())
        dims = tuple(dim.get_length() if dim.is_static else "" for dim in shape) if shape.rank.is_static else None
        inputs.append(TensorSpec(_name(port, position), dtype, dims))
    return tuple(inputs)


def signature(model: Any) -> Signature:
    outputs = []
    for position, (port, result) in enumerate(zip(model.outputs, model.get_results())):
        # The ONNX reader names each result after its output, while a port also has its aliases.
        own = result.get_friendly_name().partition("/sink_port")[0]
        outputs.append(own if own in port.get_names() else _name(port, position))
    quantized = any(node.get_type_name() == "FakeQuantize" for node in model.get_ops())
    return Signature(inputs_of(model), tuple(outputs), "int8" if quantized else "float32")
