"""What the catalogue cannot say as data about a kind of error, by the kind's id."""

from doctor.diagnosis.logs.rules import (
    calibration,
    coreml,
    installs,
    onnx_export,
    onnx_graphs,
    onnxruntime,
    openvino,
    torch_devices,
    torch_dtypes,
)

_FAMILIES = (
    calibration,
    coreml,
    installs,
    onnx_export,
    onnx_graphs,
    onnxruntime,
    openvino,
    torch_devices,
    torch_dtypes,
)
RULES = {name: rules for family in _FAMILIES for name, rules in family.RULES.items()}
