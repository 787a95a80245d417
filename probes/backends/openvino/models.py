"""Whole models, and single ONNX nodes, on OpenVINO."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from importlib import import_module
from typing import Any, Callable

import numpy as np

from probes import dtypes
from probes.backends import loading
from probes.backends.openvino import runtime
from probes.case import from_bfloat16
from probes.models.signature import Port
from probes.stages import Stopped, stage

NEEDS_SHAPES = True
read_node = runtime.read


def open_node(model: bytes, device: str) -> Callable[[dict[str, Any]], list[Any]]:
    session = Session(runtime.read(model), device, "float32", tiny=True)
    return lambda feeds: list(session.run(feeds).values())


def _name(port: Any, position: int, wanted: Any = ()) -> str:
    """A port may have several names."""
    names = sorted(port.get_names())
    return next((name for name in names if name in wanted), port.get_any_name() if names else f"port_{position}")


class Session:
    def __init__(self, model: Any, device: str, dtype: str, tiny: bool = False) -> None:
        self._device, self._dtype = device, dtype
        self._compiled = runtime.compile_for(model, device, dtype, tiny)
        # The ONNX reader names each result after its output, while a port also has its aliases.
        results = [result.get_friendly_name().partition("/sink_port")[0] for result in model.get_results()]
        self._outputs = [_name(port, position, [results[position]]) for position, port in enumerate(model.outputs)]
        with stage("load"):
            self._request = self._compiled.create_infer_request()

    def run(self, feeds: dict[str, np.ndarray]) -> dict[str, Any]:
        names = [_name(port, position, feeds) for position, port in enumerate(self._compiled.inputs)]
        with stage("run"):
            self._request.infer({position: feeds[name] for position, name in enumerate(names)})
            return {name: _array(tensor) for name, tensor in zip(self._outputs, self._request.output_tensors)}

    def executed(self) -> dict[str, Any]:
        used = runtime.precisions(self._compiled, self._device, self._dtype)
        native = used & ({"int8", "uint8"} if self._dtype == "int8" else {self._dtype})
        return {"runs_as": None if native else runtime.substitute(self._dtype, used & set(dtypes.FLOATS))}


def _array(tensor: Any) -> np.ndarray:
    kind = tensor.element_type.get_type_name()
    if kind == "bf16":  # it hands these bits over as if they were float16
        return from_bfloat16(tensor.data.view(np.uint16))
    return np.array(tensor.str_data if kind == "string" else tensor.data)


def read(source: dict[str, Any]) -> Any:
    with stage("convert"):
        return runtime.core().read_model(source["path"])


def open_model(source: dict[str, Any], device: str, dtype: str) -> Session:
    return Session(read(source), device, dtype)


def save(model: Any, folder: str) -> dict[str, Any]:
    """With ``serialize``, since ``save_model`` would compress the weights to float16."""
    path = os.path.join(folder, "model.xml")
    runtime.api.serialize(model, path, os.path.join(folder, "model.bin"))
    return {"format": "openvino", "path": path}


def store(source: dict[str, Any], inputs: Sequence[str], folder: str, half: bool = False) -> dict[str, Any]:
    """Any model that it reads, in its own format. ``half`` stores the weights in float16."""
    model = read(source)
    with stage("convert"):
        if half:
            import_module("openvino._offline_transformations").compress_model_transformation(model)
        return save(model, folder)


def describe(source: dict[str, Any]) -> dict[str, Any]:
    """The inputs and the precision of a model in OpenVINO's own format."""
    model = read(source)
    ports = []
    for position, port in enumerate(model.inputs):
        shape = port.get_partial_shape()
        dims = [dim.get_length() if dim.is_static else "" for dim in shape] if shape.rank.is_static else None
        ports.append(Port(_name(port, position), dtypes.canonical(port.get_element_type().get_type_name()), dims))
    quantized = any(node.get_type_name() == "FakeQuantize" for node in model.get_ops())
    return {"inputs": ports, "dtype": "int8" if quantized else "float32"}


def convert(source: dict[str, Any], inputs: list[str], folder: str, dtype: str) -> dict[str, Any]:
    """Straight from torch. If ops are lacking, gives their places in the model as ``lacking``."""
    loading.require("torch", "converting from torch")
    from probes.backends.torch import sources, tracing

    converter = runtime.torch_converter()
    subject = sources.load(source)
    traced, examples = tracing.trace(subject, inputs[0])
    shapes = [[dim if isinstance(dim, int) else -1 for dim in port.dims or ()] for port in subject.inputs]
    try:
        with stage("convert"):
            model = converter(traced, example_input=examples, input=shapes)
    except Stopped as stop:
        lacking = re.findall(
            r"\w+::\w+", " ".join(re.findall(r"No conversion rule found for operations: (.*)", stop.message))
        )
        failed = re.findall(r"aten::\w+", " ".join(re.findall(r"Conversion is failed for: (.*)", stop.message)))
        return {"message": stop.message, "lacking": tracing.places(traced, lacking or failed)}
    for ports, names in (
        (model.inputs, [port.name for port in subject.inputs]),
        (model.outputs, subject.output_names(examples)),
    ):
        for port, name in zip(ports, names):
            port.get_tensor().set_names({name})
    return save(model, folder)
