"""ONNX Runtime, with each execution provider as a device."""

from probes import dtypes
from probes.backends.spec import Spec

_BUILDS = ("gpu", "directml", "openvino", "rocm", "migraphx", "qnn", "cann", "silicon", "webgpu", "training")

SPEC = Spec(
    name="onnxruntime",
    title="ONNX Runtime",
    module="onnxruntime",
    distributions=("onnxruntime", *(f"onnxruntime-{build}" for build in _BUILDS)),
    devices=(
        *("cpu", "cuda", "tensorrt", "nvtensorrtrtx", "dml", "coreml", "openvino", "rocm", "migraphx"),
        *("dnnl", "qnn", "xnnpack", "webgpu", "vitisai", "cann", "acl", "armnn", "nnapi", "rknpu", "vsinpu"),
    ),
    dtypes=dtypes.ALL,
    routes=("onnx",),
    variables=("ORT_", "ALLOW_RELEASED_ONNX", "CUDA", "CUDNN", "NVIDIA_", "TRT_"),
    import_seconds={"onnxruntime": 0.25},
    cell_seconds=0.001,
    process="onnxruntime",
    opens=("onnx",),
    offers=("quantize", "retype"),
    environment={"ORT_DISABLE_TELEMETRY": "1"},
)


def device_of(provider: str) -> str:
    return provider.replace("ExecutionProvider", "").lower()
