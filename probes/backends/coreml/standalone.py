"""Run an optimized model. This text is copied into its folder's script, so it imports nothing of optdoctor."""

from __future__ import annotations

import platform
from typing import Any, Callable

import coremltools
import numpy as np


def open_runner(path: str, settings: dict[str, Any], outputs: list[str]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    if not platform.mac_ver()[0]:
        raise RuntimeError(f"Core ML predicts only on macOS. Copy the folder with {path} to a Mac.")
    model = coremltools.models.MLModel(path, compute_units=coremltools.ComputeUnit[settings["compute_units"]])
    described = model.get_spec().description
    # Core ML lets go of an input later, on a thread without the GIL. If that freed the array, Python would crash.
    buffers: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}

    def stored(values: Any, port: Any) -> np.ndarray:
        """Core ML takes no scalar, no boolean and no int64."""
        kind = port.type.multiArrayType
        array = np.atleast_1d(values).astype("int32" if kind.dataType == kind.INT32 else "float32")
        buffer = buffers.setdefault((port.name, array.shape), array)
        buffer[...] = array
        return buffer

    def run(inputs: dict[str, Any]) -> dict[str, Any]:
        feeds = {port.name: stored(inputs[name], port) for name, port in zip(settings["inputs"], described.input)}
        results = model.predict(feeds)
        arrays = (np.asarray(results[port.name]) for port in described.output)
        return {name: one.astype("float32") if one.dtype.kind == "f" else one for name, one in zip(outputs, arrays)}

    return run
