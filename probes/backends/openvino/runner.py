"""Runs a model on OpenVINO."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import openvino

#: Before 2023.1 the API lives in ``openvino.runtime``.
api: Any = openvino if hasattr(openvino, "Core") else import_module("openvino.runtime")
HINT = "INFERENCE_PRECISION_HINT"


def compile_model(core: Any, model: Any, device: str, config: Mapping[str, str]) -> Any:
    """A device that refuses the precision is asked for float32, and then for none."""
    unhinted = {key: value for key, value in config.items() if key != HINT}
    for hint in dict.fromkeys((config[HINT], "f32")) if HINT in config else ():
        try:
            return core.compile_model(model, device, {**unhinted, HINT: hint})
        except RuntimeError as error:
            if HINT not in str(error) and "support BF16" not in str(error):
                raise
    return core.compile_model(model, device, unhinted)


def input_names(model: Any) -> list[set[str]]:
    """Each input may have several."""
    return [set(port.get_names()) or {f"port_{position}"} for position, port in enumerate(model.inputs)]


def in_order(inputs: Sequence[set[str]], by_name: Mapping[str, Any]) -> list[Any]:
    return [by_name[min(names & set(by_name) or names)] for names in inputs]


def to_array(tensor: Any) -> np.ndarray:
    kind = tensor.element_type.get_type_name()
    if kind == "bf16":  # it hands these bits over as if they were float16
        return np.asarray(tensor.data.view(np.uint16).astype(np.uint32) << 16, np.uint32).view(np.float32)
    return np.array(tensor.str_data if kind == "string" else tensor.data)


class Runner:
    """A model that is compiled for its usual size can be faster there. Other sizes get a dynamic one when they come."""

    def __init__(self, path: str, settings: Mapping[str, Any], outputs: Sequence[str]) -> None:
        self._core, self._path, self._settings, self._outputs = api.Core(), path, settings, outputs
        model = self._core.read_model(path)
        self._names = input_names(model)
        self._usual = in_order(self._names, settings["usual_shapes"]) if settings["usual_shapes"] else None
        if self._usual:
            model.reshape(dict(enumerate(self._usual)))
        self.compiled = self._compile(model)
        self._requests = {bool(self._usual): self.compiled.create_infer_request()}
        self._lock = threading.Lock()  # a request serves one caller at a time

    def _compile(self, model: Any) -> Any:
        threads = {"INFERENCE_NUM_THREADS": str(self._settings["threads"])} if "threads" in self._settings else {}
        return compile_model(self._core, model, self._settings["device"], {**self._settings["config"], **threads})

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        arrays = in_order(self._names, inputs)
        for name, values in inputs.items():
            if values.dtype == np.int64 and not np.array_equal(values.astype(np.int32), values):
                raise ValueError(f"{name} does not fit 32 bits, in which OpenVINO computes with integers")
        is_usual = bool(self._usual) and [list(array.shape) for array in arrays] == self._usual
        with self._lock:
            if is_usual not in self._requests:
                self._requests[is_usual] = self._compile(self._core.read_model(self._path)).create_infer_request()
            request = self._requests[is_usual]
            request.infer(dict(enumerate(arrays)))
            return dict(zip(self._outputs, map(to_array, request.output_tensors)))
