"""NNCF's results run on OpenVINO's devices."""

from __future__ import annotations

from probes.backends.openvino import devices
from probes.backends.spec import Device

discover = devices.discover


def examine(device: Device) -> Device:
    return devices.examine(device)._replace(default_dtype="")
