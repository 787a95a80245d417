"""Core ML places each op itself and keeps tiny ones on the CPU, so that is the one device."""

from __future__ import annotations

import platform

from probes.backends.spec import Device

CAN_PREDICT = bool(platform.mac_ver()[0])
NOT_RUN = "converted, and not run: Core ML predicts only on macOS"


def discover() -> list[Device]:
    return [Device("cpu", "" if CAN_PREDICT else "converts only")]
