"""The lines that load a model on ONNX Runtime."""

from __future__ import annotations

from probes.backends.spec import Device
from probes.backends.usage import literal


def code(path: str, device: Device, dtype: str, version: str) -> str:
    imports, where = literal(path)
    beside = ["CUDAExecutionProvider"] * (device.name == "tensorrt")
    providers = list(dict.fromkeys([device.description, *beside, "CPUExecutionProvider"]))
    return f"{imports}import onnxruntime\nsession = onnxruntime.InferenceSession({where}, providers={providers})"
