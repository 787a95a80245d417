"""Run an optimized model. This text is copied into its folder's script, so it imports nothing of optdoctor."""

from __future__ import annotations

from typing import Any, Callable

import onnxruntime


def open_runner(path: str, settings: dict[str, Any], outputs: list[str]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    session = onnxruntime.InferenceSession(path, options, providers=settings["providers"])
    if settings["providers"][0] not in session.get_providers():
        raise RuntimeError(f"{settings['providers'][0]} does not load here")
    session.disable_fallback()
    # An export drops the inputs that the model does not use.
    used = {port.name for port in (*session.get_inputs(), *session.get_overridable_initializers())}
    return lambda inputs: dict(zip(outputs, session.run(None, {name: inputs[name] for name in used & set(inputs)})))
