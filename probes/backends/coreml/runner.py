"""Runs a Core ML package."""

from __future__ import annotations

import platform
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import coremltools
import numpy as np


class Runner:
    def __init__(self, path: str, settings: Mapping[str, Any], outputs: Sequence[str]) -> None:
        if not platform.mac_ver()[0]:
            raise RuntimeError(f"Core ML predicts only on macOS. Copy the folder with {path} to a Mac.")
        self._model = coremltools.models.MLModel(path, compute_units=coremltools.ComputeUnit[settings["compute_units"]])
        described = self._model.get_spec().description
        self._inputs = dict(zip(settings["inputs"], described.input))
        self._outputs = dict(zip(outputs, described.output))
        # Core ML lets go of an input later, on a thread without the GIL. If that freed the array, Python would crash.
        self._buffers: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}
        self._lock = threading.Lock()  # the buffers serve one caller at a time

    def _stored(self, values: Any, feature: Any) -> np.ndarray:
        """Core ML takes no scalar, no boolean and no int64."""
        kind = feature.type.multiArrayType
        array = np.atleast_1d(values).astype("int32" if kind.dataType == kind.INT32 else "float32")
        buffer = self._buffers.setdefault((feature.name, array.shape), array)
        buffer[...] = array
        return buffer

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            stored = {one.name: self._stored(inputs[name], one) for name, one in self._inputs.items()}
            results = self._model.predict(stored)
        arrays = {name: np.asarray(results[feature.name]) for name, feature in self._outputs.items()}
        return {name: array.astype("float32") if array.dtype.kind == "f" else array for name, array in arrays.items()}
