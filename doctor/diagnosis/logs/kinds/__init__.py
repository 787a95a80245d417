"""The kinds of error that ``explain`` knows. A kind is one entry, and the narrower of two comes first."""

from doctor.diagnosis.logs.kinds import (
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
    installs,
    torch_dtypes,
    torch_devices,
    onnx_export,
    onnxruntime,
    onnx_graphs,
    openvino,
    calibration,
    coreml,
)
KINDS = [kind for family in _FAMILIES for kind in family.KINDS]
