"""NNCF: quantize an op to int8, then run it with OpenVINO."""

from probes.backends.spec import Spec

#: NNCF imports it only to ask whether a model is of its kind.
UNUSED = ("onnx",)

SPEC = Spec(
    name="nncf",
    title="NNCF",
    module="nncf",
    distributions=("nncf",),
    devices=("cpu", "gpu", "npu"),
    dtypes=("int8",),
    routes=("onnx",),
    variables=("NNCF",),
    import_seconds={"torch": 1.3, "openvino": 0.3, "nncf": 0.7},
    cell_seconds=0.1,
    process="openvino",
    opens=("onnx", "openvino"),
    offers=("quantize",),
    needs=("openvino",),
    only_quantized=True,
    environment={"NNCF_CI": "1"},
)
