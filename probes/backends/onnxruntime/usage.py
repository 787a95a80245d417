"""The lines that load a model on ONNX Runtime, and the settings that ``standalone`` takes."""

from __future__ import annotations

from typing import Any

from probes.backends.spec import Device
from probes.backends.usage import literal


def _providers(device: Device) -> list[str]:
    beside = ["CUDAExecutionProvider"] * (device.name == "tensorrt")
    return list(dict.fromkeys([device.description, *beside, "CPUExecutionProvider"]))


def code(path: str, device: Device, dtype: str, version: str) -> str:
    (imports, where), providers = literal(path), _providers(device)
    preloads = "CUDAExecutionProvider" in providers and [int(part) for part in version.split(".")[:2]] >= [1, 21]
    imports += "import onnxruntime\n"
    imports += "onnxruntime.preload_dlls()\n" * preloads
    return f"{imports}session = onnxruntime.InferenceSession({where}, providers={providers})"


def settings(device: Device, dtype: str, threads: int, **_: Any) -> dict[str, Any]:
    return {"providers": _providers(device), "threads": threads}
