"""The providers that ONNX Runtime lists, each tried with a session: being listed proves nothing."""

from __future__ import annotations

import onnxruntime as ort

from probes.backends.onnxruntime import device_of, sessions
from probes.backends.spec import Device
from probes.capture import printed
from probes.case import Case
from probes.onnx_graph import expression
from probes.ops import OPS
from probes.stages import Stopped, plain, stage

#: It calls web services and computes nothing here.
_NOT_A_DEVICE = "AzureExecutionProvider"


def examine(device: Device) -> Device:
    """New CUDA providers load without cuDNN, and say so only when a convolution needs it."""
    case = Case(OPS["conv2d" if device.name == "cuda" else "add"], "float32")
    try:
        with printed() as log:  # the reason is only ever printed
            session = sessions.open_session(expression.build(case), device.name, ort.SessionOptions())
            with stage("run"):
                session.run(None, case.feeds)
    except Stopped as stop:
        raise Stopped(stop.status, stop.stage, plain(f"{stop.message}\n{log.getvalue()}")) from stop
    return device


def discover() -> list[Device]:
    listed = [provider for provider in ort.get_available_providers() if provider != _NOT_A_DEVICE]
    listed.sort(key=lambda provider: provider != sessions.CPU)
    return [Device(device_of(provider), provider) for provider in listed]
