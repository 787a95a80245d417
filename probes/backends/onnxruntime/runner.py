"""Runs an ONNX model on ONNX Runtime."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
import onnxruntime

from probes.prediction.loop import cache_names, past_name, present_name

TENSORRT = "TensorrtExecutionProvider"
BFLOAT16, BFLOAT16_CODE = "tensor(bfloat16)", 16
#: Parts of the names of the element types that numpy lacks.
NOT_IN_NUMPY = ("bfloat16", "float8", "float4", "int4", "int2")
#: In a decoder's metadata: its attention can write each new key and value into the array that holds the old ones.
SHARES_CACHE = "optdoctor.shares_cache"
_SPARE_TOKENS = 128


def preload(providers: Sequence[str]) -> None:
    """The providers do not find the libraries that pip installs for them by themselves."""
    if TENSORRT in providers:
        with suppress(Exception):
            import_module("tensorrt_libs")
    if "CUDAExecutionProvider" in providers and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()


def _numpy_lacks(declared: str) -> bool:
    return declared.startswith("tensor(") and any(part in declared for part in NOT_IN_NUMPY)


def _to_value(array: np.ndarray, declared: str) -> Any:
    if declared != BFLOAT16:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = np.array(array.astype(np.float32).view(np.uint32) >> 16, np.uint16)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, BFLOAT16_CODE)


def _from_value(value: Any) -> Any:
    """bfloat16 comes as float32. Other types that numpy lacks were computed, and cannot be read."""
    if value.data_type() != BFLOAT16:
        return None if _numpy_lacks(value.data_type()) else value.numpy()
    bits = np.frombuffer(ctypes.string_at(value.data_ptr(), 2 * int(np.prod(value.shape()))), np.uint16)
    return (bits.astype(np.uint32) << 16).view(np.float32).reshape(value.shape())


def _engine_cache(path: str, settings: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    """TensorRT builds for minutes. It knows an engine by the graph's names and not by its weights."""
    if "engine_cache" not in settings or not os.access(os.path.dirname(path), os.W_OK):
        return {}
    name = "-".join(map(str, (onnxruntime.__version__, os.stat(path).st_mtime_ns, *sizes.values())))
    folder = os.path.join(os.path.dirname(path), settings["engine_cache"], name)
    os.makedirs(folder, exist_ok=True)
    return {"trt_engine_cache_enable": True, "trt_engine_cache_path": folder}


def _open(path: str, settings: Mapping[str, Any], sizes: Mapping[str, int], options: Any = None) -> Any:
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    if settings.get("shares_cores"):  # after a run its threads would spin on, and slow the next network
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if not settings.get("optimize_graph", True):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in settings.get("custom_ops", ()):
        options.register_custom_ops_library(os.path.join(os.path.dirname(path), library))
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    disabled = set(settings.get("disabled_optimizers", ()))
    providers = [
        (name, _engine_cache(path, settings, sizes) if name == TENSORRT else {}) for name in settings["providers"]
    ]
    session = onnxruntime.InferenceSession(path, options, providers, disabled_optimizers=disabled, enable_fallback=0)
    if settings["providers"][0] not in session.get_providers():
        raise RuntimeError(f"{settings['providers'][0]} does not load here")
    session.disable_fallback()
    return session


def _with_room(past: np.ndarray, total: int) -> np.ndarray:
    """An array that begins with these keys or values. The last step's is used again while it is long enough."""
    rows, heads, length, width = past.shape
    whole = past.base
    is_start = isinstance(whole, _CacheArray) and whole.strides == past.strides and len(whole) == rows
    if not (is_start and whole is not None and whole.shape[2] >= total):
        whole = _CacheArray((rows, heads, total + _SPARE_TOKENS, width), np.float32)
        whole[:, :, :length], whole[:, :, length:] = past, 0
    return whole


class _CacheArray(np.ndarray):
    """One that was made here, and so may be written to."""


def _run_with_cache_in_place(session: Any, inputs: dict[str, Any], outputs: Sequence[str]) -> dict[str, Any]:
    """Otherwise each step would copy the whole cache. The outputs are the logits, and then the cache."""
    binding, total, presents = session.io_binding(), inputs["mask"].shape[1], {}
    binding.bind_output(outputs[0])
    cache = cache_names(inputs)
    for name in inputs.keys() - map(past_name, cache):
        binding.bind_cpu_input(name, inputs[name])
    for name in cache:
        whole = _with_room(inputs[past_name(name)], total)
        place = "cpu", 0, np.float32, whole.shape, whole.ctypes.data
        binding.bind_input(past_name(name), *place)
        binding.bind_output(present_name(name), *place)
        presents[present_name(name)] = whole[:, :, :total]
    session.run_with_iobinding(binding)
    return {outputs[0]: binding.get_outputs()[0].numpy(), **presents}


class Runner:
    """At its usual size, all that depends on sizes alone is computed once. Other sizes get a session when they come."""

    def __init__(self, path: str, settings: Mapping[str, Any], outputs: Sequence[str], options: Any = None) -> None:
        preload(settings["providers"])
        self._path, self._settings, self._outputs = os.path.abspath(path), settings, outputs
        self.session = session = _open(self._path, settings, settings.get("usual_sizes", {}), options)
        self._for_any_size = None if settings.get("usual_sizes") else session
        self._lock = threading.Lock()
        self._shapes = {one.name: one.shape for one in session.get_inputs()}
        self._types = {one.name: one.type for one in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._needs_values = any(_numpy_lacks(one.type) for one in (*session.get_inputs(), *session.get_outputs()))
        is_float32 = set(self._types.values()) == {"tensor(int64)", "tensor(float)"}
        self._shares_cache = is_float32 and SHARES_CACHE in session.get_modelmeta().custom_metadata_map

    def _session_for(self, inputs: dict[str, Any]) -> Any:
        sizes = (pair for name in inputs for pair in zip(self._shapes.get(name, ()), inputs[name].shape))
        if self._for_any_size is self.session or all(dim == size for dim, size in sizes if isinstance(dim, int)):
            return self.session
        with self._lock:
            self._for_any_size = self._for_any_size or _open(self._path, self._settings, {})
        return self._for_any_size

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        # An export drops the inputs that the model does not use.
        used = {name: array for name, array in inputs.items() if name in self._types}
        session = self._session_for(used)
        if self._shares_cache:
            return _run_with_cache_in_place(session, used, self._outputs)
        if self._needs_values:
            values = {name: _to_value(array, self._types[name]) for name, array in used.items()}
            return dict(zip(self._outputs, map(_from_value, session.run_with_ort_values(None, values))))
        arrays = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in used.items()}
        return dict(zip(self._outputs, session.run(None, arrays)))
