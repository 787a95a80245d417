"""NNCF's results run on OpenVINO's devices."""

from __future__ import annotations

from probes.backends.openvino import devices
from probes.backends.spec import Device


def discover() -> list[Device]:
    return [device._replace(default_dtype="") for device in devices.discover()]
