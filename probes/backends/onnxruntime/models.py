"""Whole ONNX models, and single nodes of them, on ONNX Runtime."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
import onnxruntime as ort

from probes.backends.onnxruntime import quantizing, sessions
from probes.case import from_bfloat16
from probes.onnx_graph import types
from probes.stages import stage

NEEDS_SHAPES = False
quantize = quantizing.quantize
_BFLOAT16 = "tensor(bfloat16)"
_PLUMBING = ("Cast", "MemcpyFromHost", "MemcpyToHost")


def open_node(model: bytes, device: str) -> Callable[[dict[str, Any]], list[Any]]:
    session = sessions.open_session(model, device, sessions.options(tiny=True))

    def run(feeds: dict[str, Any]) -> list[Any]:
        with stage("run"):
            return list(session.run(None, feeds))

    return run


def _to_value(array: np.ndarray, declared: str) -> Any:
    if declared != _BFLOAT16:
        return ort.OrtValue.ortvalue_from_numpy(array)
    bits = np.array(array.astype(np.float32).view(np.uint32) >> 16, np.uint16)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, types.code_of("bfloat16"))


def _from_value(value: Any) -> Any:
    """bfloat16 comes as float32. Other types that numpy lacks were computed, and cannot be read."""
    if value.data_type() != _BFLOAT16:
        return value.numpy() if types.from_schema(value.data_type()) in types.NUMPY else None
    data = ctypes.string_at(value.data_ptr(), 2 * int(np.prod(value.shape())))
    return from_bfloat16(np.frombuffer(data, np.uint16)).reshape(value.shape())


def _is_exotic(declared: str) -> bool:
    return declared.startswith("tensor(") and types.from_schema(declared) not in (*types.NUMPY, "string")


class Session:
    def __init__(self, path: str, device: str, dtype: str) -> None:
        self._device, self._dtype = device, dtype
        self._profiled = device != "cpu" or dtype in ("float16", "bfloat16")
        self._session = sessions.open_session(path, device, sessions.options(self._profiled))
        self._inputs = {port.name: port.type for port in self._session.get_inputs()}
        # An export drops the inputs that the model does not use.
        self._used = {*self._inputs, *(port.name for port in self._session.get_overridable_initializers())}
        self._outputs = {port.name: port.type for port in self._session.get_outputs()}

    def run(self, feeds: dict[str, np.ndarray]) -> dict[str, Any]:
        feeds = {name: array for name, array in feeds.items() if name in self._used}
        with stage("run"):
            if any(map(_is_exotic, (*self._inputs.values(), *self._outputs.values()))):
                values = {name: _to_value(array, self._inputs.get(name, "")) for name, array in feeds.items()}
                return dict(zip(self._outputs, map(_from_value, self._session.run_with_ort_values(None, values))))
            arrays = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in feeds.items()}
            return dict(zip(self._outputs, self._session.run(None, arrays)))

    def executed(self) -> dict[str, Any]:
        return placement(sessions.kernels_run(self._session), self._device, self._dtype) if self._profiled else {}


def placement(kernels: Sequence[sessions.Kernel], device: str, dtype: str) -> dict[str, Any]:
    """Shape arithmetic runs on the CPU by design, so only kernels on floats count."""
    work = [
        kernel
        for kernel in kernels
        if kernel.op_type not in _PLUMBING and any("float" in name or name == "double" for name in kernel.types)
    ]
    on_cpu = [kernel.node for kernel in work if kernel.provider == sessions.CPU and device != "cpu"]
    if work and len(on_cpu) == len(work):
        return {"runs_as": "cpu", "on_cpu": list(dict.fromkeys(on_cpu))}
    if work and device == "tensorrt" and all(kernel.provider in (sessions.CPU, sessions.CUDA) for kernel in work):
        return {"runs_as": "cuda", "on_cpu": list(dict.fromkeys(on_cpu))}
    widened = dtype in ("float16", "bfloat16") and 2 * sum(dtype not in kernel.types for kernel in work) > len(work)
    return {"runs_as": "float32" if widened else None, "on_cpu": list(dict.fromkeys(on_cpu))}


def open_model(source: dict[str, Any], device: str, dtype: str) -> Session:
    return Session(source["path"], device, dtype)
