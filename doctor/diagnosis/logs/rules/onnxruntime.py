"""ONNX Runtime: missing kernels, providers and their libraries."""

import re

from doctor.diagnosis.logs.kind import Named, Rules
from doctor.diagnosis.logs.rules.commands import cuda_setup, pip
from doctor.diagnosis.logs.sightings import Problem, Sighting, Values
from probes import dtypes

_FUSED = ("NhwcConv", "GroupNorm", "SkipGroupNorm", "BiasSplitGelu", "BiasAdd", "MultiHeadAttention", "NhwcFusedConv")
_PRELOAD = "Install the matching CUDA and cuDNN, and put them on the library path or call onnxruntime.preload_dlls():"
_WHEEL_OF = {"dml": "directml", "openvino": "openvino", "cuda": "gpu", "tensorrt": "gpu", "rocm": "rocm", "qnn": "qnn"}
_CUDA_LIBRARY = re.compile(
    r"(lib)?(cuda\.|cudnn|cublas|cudart|cufft|curand|cusparse|nvrtc|nvinfer|nvonnxparser|zlibwapi)", re.I
)
#: cuFFT's number is one less than CUDA's.
_LIBRARY_OF_CUDA = re.compile(r"(?:lib)?cu(blas|dart|fft)(?:Lt)?(?:\.so\.|64_)(1\d)")


def _is_cuda_library(values: Values) -> bool:
    return bool(_CUDA_LIBRARY.match(values.get("library", "cudnn")))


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


def _other_cuda(problem: Problem) -> dict[str, str]:
    """A library's name tells the CUDA that asks for it, and torch's build tells the one that is there."""
    named = (_LIBRARY_OF_CUDA.match(library) for library in problem.all("library"))
    needed = next((str(int(found[2]) + (found[1] == "fft")) for found in named if found), "")
    present = problem.one("torch-cuda")
    if not needed or needed == present:
        return {}
    if not present:
        return {"guess": f"The wheel that asks for it was built for CUDA {needed}, and this machine has another."}
    return {
        "cause": f"{{library}} belongs to CUDA {needed}, and torch here is built for CUDA {present}. So this is a "
        f"CUDA {needed} wheel on a CUDA {present} machine.",
        "fix": f"Replace that CUDA {needed} wheel by its build for CUDA {present}:",
    }


def _libraries(problem: Problem) -> dict[str, str]:
    setup, library = cuda_setup(problem), problem.one("library")
    if not problem.near("libnvinfer|nvinfer_|nvonnxparser") or problem.near("libcudnn|libcublas"):
        needs = f"This build needs cuDNN {{version}} and CUDA {{limit}}. {_PRELOAD}"
        fields = {"command": pip("uninstall -y onnxruntime-gpu", setup.onnxruntime())}
        if setup.torch_cuda == "11":  # PyPI's last build for it
            fields["command"] = pip('install "onnxruntime-gpu==1.18.0"')
        return fields | ({"fix": needs} if problem.one("limit") else {}) | _other_cuda(problem)
    return {
        "title": "ONNX Runtime cannot load its TensorRT libraries",
        "fix": "Leave TensorRT out of providers, or install it and import tensorrt_libs before a session:",
        "command": pip(setup.tensorrt(library)),
    }


RULES = {
    "other-provider-op": Rules(when=lambda values: _op(values) in ("", *_FUSED), cells=cells),
    "quantized-kernel": Rules(cells=cells),
    "no-kernel": Rules(cells=cells),
    "cuda-libraries": Rules(when=_is_cuda_library, refine=_libraries),
    "cuda-library-missing": Rules(when=_is_cuda_library, refine=_other_cuda),
    "provider-missing": Rules(refine=_wheel),
}
