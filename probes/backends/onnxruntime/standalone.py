"""Run an optimized model. This text is copied into its folder's script, so it imports nothing of optdoctor."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from typing import Any, Callable

import onnxruntime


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
