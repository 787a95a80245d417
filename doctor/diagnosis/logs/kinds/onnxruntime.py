"""ONNX Runtime: missing kernels, providers and their libraries."""

import re

from doctor.diagnosis.logs.kind import INSTALL, Kind, Named, Problem, Sighting, Values
from doctor.diagnosis.logs.kinds.commands import CHECK, REPAIR, cuda_setup, pip
from probes import dtypes

_NO_KERNEL = (
    "Could not find an implementation for {op}({number}) node with name",
    "Could not find an implementation for the node {node}:{op}({number})",
    "Failed to find kernel for {op}({number})",
)
_FUSED = ("NhwcConv", "GroupNorm", "SkipGroupNorm", "BiasSplitGelu", "BiasAdd", "MultiHeadAttention", "NhwcFusedConv")
_PRELOAD = "Install the matching CUDA and cuDNN, and put them on the library path or call onnxruntime.preload_dlls():"
_WHEEL_OF = {"dml": "directml", "openvino": "openvino", "cuda": "gpu", "tensorrt": "gpu", "rocm": "rocm", "qnn": "qnn"}
_CUDA_LIBRARY = re.compile(
    r"(lib)?(cuda\.|cudnn|cublas|cudart|cufft|curand|cusparse|nvrtc|nvinfer|nvonnxparser|zlibwapi)", re.I
)


def _op(values: Values) -> str:
    return values.get("op", "").rpartition(".")[2]


def cells(sighting: Sighting) -> list[Named]:
    """Most of these messages name no dtype, and no provider: the CPU's is the last one to be asked."""
    typed = re.search(r"nodeinthemodelhasthefollowingtype\(tensor\((\w+)\)", sighting.around)
    dtype = sighting.values.get("dtype") or (typed[1] if typed else "")
    named = Named("onnxruntime", "cpu", dtypes.canonical(dtype.removeprefix("ML")), _op(sighting.values))
    return [named] if "op" in sighting.values else []


def _wheel(problem: Problem) -> dict[str, str]:
    build = _WHEEL_OF.get(problem.one("provider").lower())
    return {"command": pip("uninstall -y onnxruntime", f"install onnxruntime-{build}")} if build else {}


def _libraries(problem: Problem) -> dict[str, str]:
    setup, library = cuda_setup(problem), problem.one("library")
    if not problem.near("libnvinfer|nvinfer_|nvonnxparser") or problem.near("libcudnn|libcublas"):
        needs = f"This build needs cuDNN {{version}} and CUDA {{limit}}. {_PRELOAD}"
        return {"command": pip(setup.onnxruntime()), **({"fix": needs} if problem.one("limit") else {})}
    return {
        "title": "ONNX Runtime cannot load its TensorRT libraries",
        "fix": "Leave TensorRT out of providers, or install it and import tensorrt_libs before a session:",
        "command": pip(setup.tensorrt(library)),
    }


KINDS = [
    Kind(
        "other-provider-op",
        "ONNX Runtime's CPU provider cannot run {op|a fused op}",
        "It is a com.microsoft op that ONNX Runtime's optimizer fuses for CUDA, and the session fell to the CPU.",
        "Run the model on the CUDA provider, use the unoptimized model, or rewrite the ops as standard ones:",
        (
            *_NO_KERNEL,
            "Packed QKV of shape (B, L, N, 3, H) not implemented for CPU",
            "Packed KV not implemented for CPU",
        ),
        REPAIR,
        when=lambda values: _op(values) in ("", *_FUSED),
        cells=cells,
    ),
    Kind(
        "quantized-kernel",
        "ONNX Runtime has no kernel for the quantized op {op}",
        "Its kernels for {op} cover only some pairs of int8 and uint8, and the model has another.",
        "Quantize again with weight_type=QuantType.QUInt8, or leave that op out with op_types_to_quantize, "
        "or use static quantization in the QDQ format.",
        _NO_KERNEL,
        CHECK,
        "The weights are signed int8, which is quantize_dynamic's default.",
        when=lambda values: re.search("Integer|QLinear|Quantize|NBits|QGemm|QAttention", _op(values)),
        cells=cells,
    ),
    Kind(
        "no-kernel",
        "ONNX Runtime has no kernel for {op}",
        "None of the session's providers implements {op} for {dtype|the dtype that the node has}.",
        "Cast around the node or export in float32. This puts in the casts:",
        (*_NO_KERNEL, "CPU execution provider: {dtype} data type is not supported with {op} opset"),
        REPAIR,
        "The node is in float16, bfloat16, float64 or an integer type that the kernel lacks.",
        cells=cells,
    ),
    Kind(
        "unknown-op",
        "ONNX Runtime does not know the op {op}",
        "It is from a custom library that is not loaded, or is newer than the runtime or the model's opset.",
        "Load its library with SessionOptions.register_custom_ops_library, upgrade the runtime, or export at an "
        "opset that has the op. This says which applies:",
        (
            "Fatal error: {op}(-1) is not a registered function/op",
            "Fatal error: {op} is not a registered function/op",
            "No Op registered for {op} with domain_version of {opset}",
        ),
        CHECK,
    ),
    Kind(
        "cuda-libraries",
        "The CUDA or cuDNN libraries do not load",
        "{library|A library that the GPU provider needs} is missing, or is of another major version than the build "
        "needs. ONNX Runtime then quietly uses the CPU.",
        _PRELOAD,
        (
            "with error: {library}: cannot open shared object file",
            'which depends on "{library}" which is missing',
            "LoadLibrary failed with error 126 ... onnxruntime_providers_",
            "Failed to create CUDAExecutionProvider. Require cuDNN {version}.* and CUDA {limit}.*",
            "Failed to create CUDAExecutionProvider",
            "Attempt to use DefaultLogger but none has been registered ... CudaProvider",
            "Failed to create TensorrtExecutionProvider",
            "CUDA_PATH is set but CUDA wasn't able to be loaded",
            "Failed to load library ... libonnxruntime_providers_cuda.so",
        ),
        when=lambda values: _CUDA_LIBRARY.match(values.get("library", "cudnn")),
        depth=INSTALL,
        explains=("cuda-library-missing",),
        refine=_libraries,
    ),
    Kind(
        "cuda-library-missing",
        "The CUDA library {library|cuDNN} does not load",
        "It is not on the library path, or another version of CUDA or cuDNN is found first.",
        "Install the CUDA and cuDNN versions that the package was built for, and take other copies off "
        "LD_LIBRARY_PATH (PATH on Windows). This says which backend lacks what:",
        (
            "{library}: cannot open shared object file",
            "Could not load library {library}",
            "Could not locate {library}. Please make sure it is in your library path",
            "cuDNN version incompatibility: PyTorch was compiled against",
            *(f"CUDNN_STATUS_{state}" for state in ("NOT_INITIALIZED", "SUBLIBRARY_", "VERSION_MISMATCH")),
        ),
        "doctor --device cuda",
        unless="dlerror:",  # TensorFlow says so at every import on a machine without a GPU
        when=lambda values: _CUDA_LIBRARY.match(values.get("library", "cudnn")),
        depth=INSTALL,
    ),
    Kind(
        "provider-missing",
        "This ONNX Runtime has no {provider} provider",
        "The installed wheel was built without {provider}ExecutionProvider, so the session runs on the CPU.",
        "Install the build that has it, with no other beside it.",
        (
            "Specified provider '{provider}ExecutionProvider' is not in available provider names",
            "Asked to use {provider}ExecutionProvider as an ONNX Runtime execution provider, but the available",
        ),
        guess="The CPU wheel, onnxruntime, is installed in place of that build or over it.",
        depth=INSTALL,
        refine=_wheel,
    ),
    Kind(
        "providers-unnamed",
        "This ONNX Runtime needs its providers named",
        "A build with several providers does not choose among them.",
        "Name them:",
        ("you are required to explicitly set the providers parameter",),
        'onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])',
    ),
    Kind(
        "input-dtype",
        "An input has another dtype than the ONNX model declares",
        "The model takes {other|one dtype}, and was given {one|another}.",
        "Cast the array with astype before the run. ONNX's float is numpy's float32, and its double is float64.",
        (
            "Unexpected input data type. Actual: (tensor({one})) , expected: (tensor({other}))",
            "Unexpected input data type. Actual: (",
        ),
    ),
    Kind(
        "input-names",
        "The inputs' names are not those of the ONNX model",
        "The run lacks an input that the model needs, or has one that it does not know.",
        "Use the names that session.get_inputs() shows. An export drops inputs that the model never reads.",
        ("are missing from input feed", "Invalid Feed Input Name:", "INVALID_ARGUMENT : Invalid input name:"),
    ),
    Kind(
        "input-shape",
        "An input has another shape than the ONNX model declares",
        "The model fixes the rank or a size of {name|an input}.",
        "Give the shape that session.get_inputs() shows, or export again with that axis dynamic.",
        ("Got invalid dimensions for input: {name} for the following indices", "Invalid rank for input: {name} Got:"),
    ),
]
