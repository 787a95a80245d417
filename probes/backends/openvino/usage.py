"""The lines that load a model on OpenVINO, and the settings that ``standalone`` takes."""

from __future__ import annotations

from typing import Any

from probes.backends.openvino import HINTS
from probes.backends.spec import Device
from probes.backends.usage import literal


def _precision(device: Device, dtype: str) -> dict[str, str]:
    """An NPU has one, and refuses to be told any other."""
    return {} if device.name.startswith("npu") else {"INFERENCE_PRECISION_HINT": HINTS.get(dtype, "f32")}


def code(path: str, device: Device, dtype: str, version: str) -> str:
    imports, where = literal(path)
    settings = _precision(device, dtype)
    module = "openvino.runtime" if version.startswith(("2022", "2023.0")) else "openvino"
    return (
        f"{imports}import {module}\nmodel = {module}.Core().compile_model({where}, {device.name.upper()!r}, {settings})"
    )


def settings(device: Device, dtype: str, threads: int, usual_shapes: Any = None, **_: Any) -> dict[str, Any]:
    config = {"PERFORMANCE_HINT": "LATENCY", **_precision(device, dtype)}
    if device.name == "cpu":
        config["INFERENCE_NUM_THREADS"] = str(threads)
    return {"device": device.name.upper(), "config": config, "usual_shapes": usual_shapes}
