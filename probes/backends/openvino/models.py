"""Read, save and describe whole models on OpenVINO."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from probes import dtypes
from probes.api.errors import stage
from probes.api.faults import Fault
from probes.api.models import Signature, TensorSpec
from probes.backends.openvino import runner, runtime
from probes.runtime import npz

#: Only a mask is this large, and it means the same as infinity.
_MASKED = 1e30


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
    weights = [node.output(0) for node in model.get_ops() if node.get_type_name() == "Constant"]
    size = sum(math.prod(port.get_shape()) * port.get_element_type().size for port in weights)
    return Signature(inputs_of(model), tuple(outputs), "int8" if quantized else "float32", size)


def overflows(model: Any, calls: Sequence[str]) -> list[Fault]:
    """The layers whose float32 results do not fit float16."""
    inputs = inputs_of(model)
    largest: dict[str, float] = {}
    layers = [op for op in model.get_ordered_ops() if op.get_type_name() not in ("Constant", "Result", "Convert")]
    ports = [port for op in layers for port in op.outputs() if port.get_element_type() == runner.api.Type.f32]
    with stage("run"):
        watched = runner.api.Model(ports, model.get_parameters())
        request = runtime.compile_for(watched, "cpu", "float32").create_infer_request()
        for feeds in map(npz.load, calls):
            request.infer([feeds[spec.name] for spec in inputs])
            for port, tensor in zip(ports, request.output_tensors):
                values, name = np.abs(tensor.data), port.get_node().get_friendly_name()
                largest[name] = max(largest.get(name, 0.0), float(values[values < _MASKED].max(initial=0)))
    return [
        Fault("float16-overflow", f"its result reaches {largest[name]:.3g}", name, name, op=op.get_type_name())
        for op, name in ((op, op.get_friendly_name()) for op in layers)
        if largest.get(name, 0) > dtypes.FLOAT16_MAX
    ]
