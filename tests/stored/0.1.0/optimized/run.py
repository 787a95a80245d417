"""Runs the model in this folder, with the settings in manifest.json that it was measured with.

    python run.py INPUTS.npz [OUTPUTS.npz]

In Python, ``load()`` gives a function from arrays by name to arrays by name.
"""

from __future__ import annotations

import json
import numpy as np
import onnxruntime
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any, Callable


def preload(providers: list[str]) -> None:
    """The providers do not find the libraries that pip installs for them by themselves."""
    if "TensorrtExecutionProvider" in providers:
        with suppress(Exception):
            import_module("tensorrt_libs")
    if "CUDAExecutionProvider" in providers and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()


def open_runner(path: str, settings: dict[str, Any], outputs: list[str]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    preload(settings["providers"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    session = onnxruntime.InferenceSession(path, options, providers=settings["providers"])
    if settings["providers"][0] not in session.get_providers():
        raise RuntimeError(f"{settings['providers'][0]} does not load here")
    session.disable_fallback()
    # An export drops the inputs that the model does not use.
    used = {port.name for port in (*session.get_inputs(), *session.get_overridable_initializers())}
    return lambda inputs: dict(zip(outputs, session.run(None, {name: inputs[name] for name in used & set(inputs)})))


def _as_taken(inputs: dict[str, Any], ports: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Each in the model's dtype. One value, such as a timestep, serves a whole batch."""
    names = [port["name"] for port in ports]
    if set(inputs) - set(names) or any(port["name"] not in inputs and not port["optional"] for port in ports):
        raise TypeError(f"the model takes {', '.join(names)}, and got {', '.join(inputs) or 'nothing'}")
    given = {port["name"]: port for port in ports if port["name"] in inputs}
    arrays = {name: np.asarray(inputs[name], port["dtype"]) for name, port in given.items()}
    for name, port in given.items():
        if port["dims"] == ["batch"] and arrays[name].size == 1:
            rows = [len(arrays[key]) for key in given if arrays[key].ndim > 1 and "batch" in (given[key]["dims"] or ())]
            arrays[name] = np.full(max(rows, default=1), arrays[name].item(), port["dtype"])
    return arrays


def open_folder(folder: str, open_runner: Callable[..., Any]) -> Callable[..., dict[str, np.ndarray]]:
    """Gives a function from arrays by name to arrays by name."""
    with open(os.path.join(folder, "manifest.json"), "rb") as file:
        manifest = json.loads(file.read())
    run = open_runner(os.path.join(folder, manifest["model"]), manifest["settings"], manifest["outputs"])
    return lambda **inputs: run(_as_taken(inputs, manifest["inputs"]))


def main(model: Callable[..., dict[str, np.ndarray]]) -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(f"usage: python {sys.argv[0]} INPUTS.npz [OUTPUTS.npz]")
    with np.load(sys.argv[1]) as inputs:
        outputs: dict[str, Any] = model(**inputs)
    for name, values in outputs.items():
        print(name, np.asarray(values).dtype, np.shape(values))
    if sys.argv[2:]:
        np.savez(sys.argv[2], **outputs)


def load() -> Callable[..., dict[str, np.ndarray]]:
    return open_folder(os.path.dirname(os.path.abspath(__file__)), open_runner)


if __name__ == "__main__":
    main(load())
