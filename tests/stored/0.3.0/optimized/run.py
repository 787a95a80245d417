"""Runs the model in this folder, with the settings in manifest.json that it was measured with.

    python run.py INPUTS.npz [OUTPUTS.npz]

In Python, ``load()`` gives a function from arrays by name to arrays by name.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any, Callable

import numpy as np


def _as_taken(inputs: dict[str, Any], specs: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Each in the model's dtype. One value, such as a timestep, serves a whole batch."""
    names = [spec["name"] for spec in specs]
    if set(inputs) - set(names) or any(spec["name"] not in inputs and not spec["optional"] for spec in specs):
        raise TypeError(f"the model takes {', '.join(names)}, and got {', '.join(inputs) or 'nothing'}")
    given = {spec["name"]: spec for spec in specs if spec["name"] in inputs}
    arrays = {name: np.asarray(inputs[name], spec["dtype"]) for name, spec in given.items()}
    for name, spec in given.items():
        if arrays[name].dtype.kind in "iub" and not np.array_equal(arrays[name], inputs[name]):
            raise TypeError(f"the model takes {name} as {spec['dtype']}, which does not hold these values")
        if spec["dims"] == ["batch"] and arrays[name].size == 1:
            rows = [len(arrays[key]) for key in given if arrays[key].ndim > 1 and "batch" in (given[key]["dims"] or ())]
            arrays[name] = np.full(max(rows, default=1), arrays[name].item(), spec["dtype"])
    return arrays


def _within_sizes(arrays: dict[str, np.ndarray], manifest: dict[str, Any]) -> dict[str, np.ndarray]:
    """At a size that it was not made for, a model may answer wrongly and raise nothing."""
    for spec in manifest["inputs"] if "limits" in manifest else ():
        if spec["name"] not in arrays or spec["dims"] is None:
            continue
        name, dims, shape = spec["name"], spec["dims"], arrays[spec["name"]].shape
        if len(shape) != len(dims) or any(isinstance(dim, int) and dim != size for dim, size in zip(dims, shape)):
            raise ValueError(f"the model takes {name} with the shape {dims}, and got {list(shape)}")
        for dim, size in zip(dims, shape):
            if size > manifest["limits"].get(dim, size):
                raise ValueError(
                    f"the model was verified up to {dim} = {manifest['limits'][dim]}, and {name} has {size}"
                )
    return arrays


CORNERS = {"empty": "no values", "negative": "a negative value", "all-padding": "a row that is all padding"}


def is_corner(values: np.ndarray, kind: str, real: float) -> bool:
    if kind == "all-padding":
        return not (values == real).any(-1).all()
    return bool((values < 0).any()) if kind == "negative" else not values.size


def _without_corners(arrays: dict[str, np.ndarray], manifest: dict[str, Any]) -> dict[str, np.ndarray]:
    for corner in manifest.get("refuses", ()):
        if corner["input"] in arrays and is_corner(arrays[corner["input"]], corner["kind"], corner["real"]):
            raise ValueError(f"{corner['input']} has {CORNERS[corner['kind']]}, for which this result is wrong")
    return arrays


def open_folder(folder: str, runner_class: Callable[..., Any]) -> Callable[..., dict[str, np.ndarray]]:
    with open(os.path.join(folder, "manifest.json"), "rb") as file:
        manifest = json.load(file)
    runner = runner_class(os.path.join(folder, manifest["model"]), manifest["settings"], manifest["outputs"])

    def model(**inputs: Any) -> dict[str, np.ndarray]:
        return runner(_without_corners(_within_sizes(_as_taken(inputs, manifest["inputs"]), manifest), manifest))

    return model


def main(model: Callable[..., dict[str, np.ndarray]]) -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(f"usage: python {sys.argv[0]} INPUTS.npz [OUTPUTS.npz]")
    with np.load(sys.argv[1]) as inputs:
        outputs: dict[str, Any] = model(**inputs)
    for name, values in outputs.items():
        print(name, np.asarray(values).dtype, np.shape(values))
    if sys.argv[2:]:
        np.savez(sys.argv[2], **outputs)


"""Runs an ONNX model on ONNX Runtime."""


import ctypes
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
import onnxruntime

BFLOAT16, BFLOAT16_CODE = "tensor(bfloat16)", 16
#: Parts of the names of the element types that numpy lacks.
NOT_IN_NUMPY = ("bfloat16", "float8", "float4", "int4", "int2")


def preload(providers: Sequence[str]) -> None:
    """The providers do not find the libraries that pip installs for them by themselves."""
    if "TensorrtExecutionProvider" in providers:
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


class Runner:
    def __init__(self, path: str, settings: Mapping[str, Any], outputs: Sequence[str], options: Any = None) -> None:
        preload(settings["providers"])
        options = options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = settings["threads"]
        if not settings.get("optimize_graph", True):
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        disabled = settings.get("disabled_optimizers", ())
        session = onnxruntime.InferenceSession(path, options, settings["providers"], disabled_optimizers=set(disabled))
        self.session = session
        if settings["providers"][0] not in session.get_providers():
            raise RuntimeError(f"{settings['providers'][0]} does not load here")
        session.disable_fallback()
        self._outputs = outputs
        self._types = {one.name: one.type for one in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._needs_values = any(_numpy_lacks(one.type) for one in (*session.get_inputs(), *session.get_outputs()))

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        # An export drops the inputs that the model does not use.
        used = {name: array for name, array in inputs.items() if name in self._types}
        if self._needs_values:
            values = {name: _to_value(array, self._types[name]) for name, array in used.items()}
            return dict(zip(self._outputs, map(_from_value, self.session.run_with_ort_values(None, values))))
        arrays = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in used.items()}
        return dict(zip(self._outputs, self.session.run(None, arrays)))


def load() -> Callable[..., dict[str, np.ndarray]]:
    return open_folder(os.path.dirname(os.path.abspath(__file__)), Runner)


if __name__ == "__main__":
    main(load())
