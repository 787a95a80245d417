"""The devices that torch lists, each tried with one small sum."""

from __future__ import annotations

import torch

from probes.backends.spec import Device
from probes.stages import stage


def _listed() -> dict[str, str]:
    found = {"cpu": ""}
    if torch.cuda.is_available():
        found["cuda"] = torch.cuda.get_device_name(0)
    if hasattr(torch.backends, "mps") and torch.backends.mps.is_available():
        found["mps"] = "Apple GPU"
    if hasattr(torch, "xpu") and torch.xpu.is_available():
        found["xpu"] = torch.xpu.get_device_name(0)
    return found


def discover() -> list[Device]:
    return [Device(name, description) for name, description in _listed().items()]


def examine(device: Device) -> Device:
    with stage("run"):
        (torch.ones(2, device=device.name) + 1).cpu()
    return device


def compiled_for() -> dict[str, str | None]:
    """What this wheel was compiled for."""
    return {"cuda": torch.version.cuda, "hip": getattr(torch.version, "hip", None)}
