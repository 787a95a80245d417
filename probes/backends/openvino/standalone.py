"""Run an optimized model. This text is copied into its folder's script, so it imports nothing of optdoctor."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Callable

import numpy as np
import openvino


def open_runner(path: str, settings: dict[str, Any], outputs: list[str]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    core = (openvino if hasattr(openvino, "Core") else import_module("openvino.runtime")).Core()

    model = core.read_model(path)
    names = [port.get_names() or {f"port_{position}"} for position, port in enumerate(model.inputs)]

    def in_order(by_name: dict[str, Any]) -> list[Any]:
        return [next(by_name[name] for name in by_name if name in known) for known in names]

    def compiled(model: Any) -> Any:
        return core.compile_model(model, settings["device"], settings["config"]).create_infer_request()

    # A model that is compiled for one size can be faster there. Other sizes get a dynamic one, when they first come.
    usual = settings["usual_shapes"] and in_order(settings["usual_shapes"])
    if usual:
        model.reshape(dict(enumerate(usual)))
    requests = {bool(usual): compiled(model)}

    def run(inputs: dict[str, Any]) -> dict[str, Any]:
        arrays = in_order(inputs)
        is_usual = [list(array.shape) for array in arrays] == usual
        if is_usual not in requests:
            requests[is_usual] = compiled(core.read_model(path))
        requests[is_usual].infer(dict(enumerate(arrays)))
        return {name: np.array(tensor.data) for name, tensor in zip(outputs, requests[is_usual].output_tensors)}

    return run
