"""The lines that load a model on OpenVINO."""

from __future__ import annotations

from probes.backends.openvino import HINTS
from probes.backends.spec import Device
from probes.backends.usage import literal


def code(path: str, device: Device, dtype: str, version: str) -> str:
    imports, where = literal(path)
    settings = {"INFERENCE_PRECISION_HINT": HINTS.get(dtype, "f32")}
    module = "openvino.runtime" if version.startswith(("2022", "2023.0")) else "openvino"
    return (
        f"{imports}import {module}\nmodel = {module}.Core().compile_model({where}, {device.name.upper()!r}, {settings})"
    )
