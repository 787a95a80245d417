"""The devices that OpenVINO lists, each tried by compiling one small sum."""

from __future__ import annotations

from probes import dtypes
from probes.backends.openvino import runtime
from probes.backends.spec import Device
from probes.case import Case
from probes.onnx_graph import expression
from probes.ops import OPS
from probes.stages import stage


def _default_dtype(listed: str) -> str:
    try:
        hint = runtime.core().get_property(listed, "INFERENCE_PRECISION_HINT")
    except RuntimeError:
        return ""
    dtype = dtypes.canonical(hint.get_type_name() if hasattr(hint, "get_type_name") else hint)
    return dtype if dtype in dtypes.HALVES else ""


def examine(device: Device) -> Device:
    name = device.name
    runtime.compile_for(runtime.read(expression.build(Case(OPS["add"], "float32"))), name, "float32", tiny=True)
    with stage("load"):
        description = str(runtime.core().get_property(name.upper(), "FULL_DEVICE_NAME")).strip()
    return Device(name, description, default_dtype=_default_dtype(name.upper()))


def discover() -> list[Device]:
    """GPU is OpenVINO's own alias for GPU.0."""
    return [Device(listed.lower().replace(".0", "")) for listed in runtime.core().available_devices]
