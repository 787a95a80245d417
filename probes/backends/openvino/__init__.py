"""OpenVINO. Ops come through its ONNX reader, or through its torch converter."""

from probes import dtypes
from probes.backends.spec import Spec

HINTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
#: Layers that move values and compute nothing.
PLUMBING = ("Input", "Output", "Const", "Reorder", "Convert", "Parameter", "Result", "Constant")

SPEC = Spec(
    name="openvino",
    title="OpenVINO",
    module="openvino",
    distributions=("openvino", "openvino-nightly"),
    devices=("cpu", "gpu", "npu", "gna"),
    dtypes=dtypes.ALL,
    routes=("onnx", "torch"),
    variables=("OV_", "OPENVINO", "ONEDNN_", "DNNL_", "OCL_", "ZE_", "TBB_"),
    import_seconds={"openvino": 0.3},
    cell_seconds=0.012,
    process="openvino",
    opens=("onnx", "openvino"),
    offers=("convert",),
    environment={"OPENVINO_TELEMETRY_OPTOUT": "1"},
    # Releases before 2025 ignore the variable, and use a stub when this package is absent.
    hidden_at_import=("openvino_telemetry",),
)
