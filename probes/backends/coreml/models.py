"""Convert a whole torch model to Core ML, and run it where Core ML can."""

from __future__ import annotations

from typing import Any

import numpy as np

from probes.backends.coreml import axes, converting, devices, standalone, usage
from probes.backends.spec import Device
from probes.backends.torch import sources
from probes.outcome import UNVERIFIED
from probes.stages import Stopped, stage


def convert(source: dict[str, Any], inputs: list[str], folder: str, dtype: str) -> dict[str, Any]:
    """If the converter does not take the dynamic axes, the package has the sizes of the first call."""
    ports = sources.load(source).inputs
    limits = axes.limits(axes.sizes(ports, call) for call in inputs)
    made = converting.convert(source, inputs[0], folder, dtype, limits)
    may_help = limits and "message" in made and not made["lacking"]
    return converting.convert(source, inputs[0], folder, dtype, {}) if may_help else made


class Session:
    def __init__(self, source: dict[str, Any], device: str, dtype: str) -> None:
        if not devices.CAN_PREDICT:
            raise Stopped(UNVERIFIED, None, devices.NOT_RUN)
        settings = usage.settings(Device(device), dtype, 0, source["inputs"])
        with stage("load"):
            self._run = standalone.open_runner(source["path"], settings, source["outputs"])

    def run(self, feeds: dict[str, np.ndarray]) -> dict[str, Any]:
        with stage("run"):
            return self._run(feeds)

    def executed(self) -> dict[str, Any]:
        return {}


open_model = Session
