"""Packages that are the wrong build, or do not fit each other."""

from collections.abc import Mapping, Sequence

from doctor.diagnosis.logs.clues import WHEELS, Clue
from doctor.diagnosis.logs.kind import INSTALL, SYMPTOM, USUAL, Kind, Named, Problem
from doctor.diagnosis.logs.kinds.commands import pip, reinstall_torch
from doctor.wording import listed
from matrix import atlas

_NEIGHBOURS = 6
_NEWER = ("rms_norm", "scaled_dot_product_attention", "float8_", "uint16", "uint32", "uint64", "xpu", "_int_mm")
_ON_THE_CPU = ("cpu-half-kernel", "half-pipeline-on-cpu", "no-gpu", "autocast-unsupported")


def _cpu_build(clues: Mapping[str, Clue], seen: Sequence[str]) -> list[Clue]:
    if "mac" in clues and "gpu" not in clues:  # a Mac has no other build
        return []
    return [clues["cpu-build"]] if "cpu-build" in clues and any(kind in seen for kind in _ON_THE_CPU) else []


def _which_torch(problem: Problem) -> dict[str, str]:
    build = f" ({problem.clues['cpu-build'].text})" if "cpu-build" in problem.clues else ""
    gpu = f", though the log names a GPU: {problem.one('gpu')}" if problem.one("gpu") else ""
    cause = (
        f"The CPU-only build of torch is installed{build}. It has no CUDA, so the model can run only on the CPU{gpu}."
    )
    if not gpu and ("mac" in problem.clues or (problem.near("(?<![:c])/users/|/opt/homebrew") and not build)):
        fix = 'A Mac has no CUDA, and no reinstall adds it: use the device "mps", or "cpu", in place of "cuda".'
        return {"cause": cause, "fix": fix}
    return {"cause": cause, "command": reinstall_torch(problem)}


def _both_wheels(clues: Mapping[str, Clue], seen: Sequence[str]) -> list[Clue]:
    """A thread may name two packages without anyone having both, so they must be in one list, or do harm."""
    wheels = [clues[name] for name in WHEELS if name in clues]
    rows = [wheel.line for wheel in wheels if wheel.is_row]
    together = rows[1:] and max(rows) - min(rows) <= _NEIGHBOURS
    return wheels if wheels[1:] and (together or "provider-missing" in seen) else []


def _which_wheels(problem: Problem) -> dict[str, str]:
    names = [name for name in WHEELS if name in problem.clues]
    return {
        "title": f"{listed(names)} are installed together",
        "command": pip(f"uninstall -y {' '.join(names)}", f"install {names[1]}"),
    }


def _newer_runtime(problem: Problem) -> dict[str, str]:
    release = atlas.shipped().first_with("onnxruntime", "numpy2")
    if not release or not problem.near("onnxruntime"):
        return {}
    return {
        "guess": "The module is onnxruntime, which the traceback imports.",
        "fix": f"Upgrade onnxruntime, which works with NumPy 2 from {release}, or go back to NumPy 1:",
    }


KINDS = [
    Kind(
        "torch-cpu-build",
        "This is the CPU build of torch, which cannot use a GPU",
        "",
        "Reinstall torch from its CUDA index, as below. With no NVIDIA GPU, run on the CPU in float32.",
        (
            "Torch not compiled with CUDA enabled",
            "PyTorch is not linked with support for cuda devices",
            "Cannot initialize CUDA without ATen_cuda library",
            "module 'torch._C' has no attribute '_cuda_setDevice'",
            "PyTorch was compiled without CUDA support",
        ),
        depth=INSTALL,
        explains=_ON_THE_CPU,
        inferred=_cpu_build,
        refine=_which_torch,
    ),
    Kind(
        "torch-lacks-device",
        "This build of torch has no {device} support",
        "The code asks for the device {device}, and this torch was built without it.",
        "Install the build of torch that is made for that device, or choose one that `doctor` lists.",
        ("Torch not compiled with {device} enabled", "PyTorch is not linked with support for {device} devices"),
        "doctor --backend torch",
        when=lambda values: values["device"].lower() != "cuda",
        depth=INSTALL,
    ),
    Kind(
        "gpu-architecture",
        "This build has no CUDA kernels for the GPU's architecture",
        "A wheel holds kernels for a range of compute capabilities, and {arch|this GPU} is outside it.",
        "Install a build that covers the GPU: a newer CUDA build for a new card, an older release for an old one. "
        "torch.cuda.get_arch_list() shows what a build has.",
        (
            "with CUDA capability {arch} is not compatible with the current PyTorch installation",
            "no kernel image is available for execution on the device",
            "cudaErrorNoKernelImageForDevice",
            "PyTorch no longer supports this GPU because it is too old",
            "Minimum and Maximum cuda capability supported by this version of PyTorch is",
            "which is of compute capability (CC) ... built for",
        ),
        depth=INSTALL,
        refine=lambda problem: (
            {} if problem.near(r"capabilitysm_[3-6]\d|tooold") else {"command": reinstall_torch(problem)}
        ),
    ),
    Kind(
        "attention-needs-newer-gpu",
        "The GPU is too old for FlashAttention",
        "Its kernels need compute capability 8.0 (Ampere) or later.",
        "Use torch's own attention:",
        ("FlashAttention only supports Ampere GPUs or newer", "FlashAttention backward only supports Ampere GPUs"),
        'from_pretrained(..., attn_implementation="sdpa")',
    ),
    Kind(
        "driver-too-old",
        "The NVIDIA driver is older than the CUDA build needs",
        "Each CUDA release needs a driver of at least a certain version.",
        "Update the driver, or install a build for an older CUDA. This names the build that fits:",
        (
            "The NVIDIA driver on your system is too old",
            "CUDA driver version is insufficient for CUDA runtime version",
            "the provided PTX was compiled with an unsupported toolchain",
            "forward compatibility was attempted on non supported HW",
        ),
        "doctor",
        depth=INSTALL,
        explains=("no-gpu",),
    ),
    Kind(
        "torchvision-mismatch",
        "torchvision or torchaudio does not match this torch",
        "Their compiled ops load only beside the very release and build (CPU or CUDA) of torch they were made for.",
        "Reinstall them together, in one command and from one index:",
        (
            "operator torchvision::{op} does not exist",
            "Couldn't load custom C++ ops. This can happen if your PyTorch and torchvision",
            "PyTorch and {package} were compiled with different CUDA",
            "Could not run 'torchvision::{op}' with arguments from the",
            "No such operator torchvision::{op}",
            "partially initialized module 'torchvision' ... has no attribute 'extension'",
            "torchvision/image.so: undefined symbol",
            "torchvision/_C ... .so: undefined symbol",
            "libtorchaudio.so: undefined symbol",
            *(
                f"{package} {{release}} {verb} torch== ... which is incompatible"
                for package in ("torchvision", "torchaudio")
                for verb in ("requires", "has requirement")
            ),
        ),
        pip("install --force-reinstall torch torchvision torchaudio"),
        depth=INSTALL,
        explains=("backend-lacks-op", "extension-mismatch", "torchvision-images"),
        refine=lambda problem: (
            {}
            if problem.near("torchaudio")
            else {
                "title": "torchvision does not match this torch",
                "command": pip("install --force-reinstall torch torchvision"),
            }
        ),
    ),
    Kind(
        "torchvision-images",
        "torchvision's image extension does not load",
        "Only torchvision.io needs it, so this warning stops nothing else.",
        "To read images with it, reinstall both together, from one index:",
        ("Failed to load image Python extension",),
        pip("install --force-reinstall torch torchvision"),
        "torchvision was built for another torch, or libjpeg or libpng is missing.",
        depth=SYMPTOM,
    ),
    Kind(
        "extension-mismatch",
        "A compiled extension was built for another torch",
        "It looks for a symbol of torch's C++ library that this release lacks.",
        "Install the extension's build for this torch and CUDA, or rebuild it with --no-build-isolation.",
        tuple(f"undefined symbol: _ZN{name}" for name in ("2at", "3c10", "5torch", "K3c10", "K2at", "K5torch")),
        depth=INSTALL,
    ),
    Kind(
        "numpy-abi",
        "A compiled module does not match the installed NumPy",
        "The module was built against NumPy 1.x, and NumPy {version|2} changed the binary interface.",
        "Upgrade the package that fails to import, or go back to NumPy 1:",
        (
            "A module that was compiled using NumPy 1.x cannot be run in NumPy {version}",
            "_ARRAY_API not found",
            "numpy.core.multiarray failed to import",
            "numpy.dtype size changed, may indicate binary incompatibility",
            "RuntimeError: Numpy is not available",
        ),
        pip('install "numpy<2"'),
        depth=INSTALL,
        refine=_newer_runtime,
    ),
    Kind(
        "numpy-removed-name",
        "The code uses np.{name}, which this NumPy has removed",
        "It was written for an older NumPy.",
        "Upgrade the package in which the traceback ends, or go back to an older NumPy:",
        (
            "`np.{name}` was removed in the NumPy {version} release",
            "`np.{name}` was a deprecated alias for the builtin",
        ),
        depth=INSTALL,
        refine=lambda problem: {"command": pip(f'install "numpy<{min(problem.all("version"), default="1.24")}"')},
    ),
    Kind(
        "numpy-too-old",
        "A compiled module needs a newer NumPy",
        "It was built against a later binary interface than the installed NumPy has.",
        "Upgrade NumPy:",
        ("module compiled against API version ... but this version of numpy is",),
        pip("install --upgrade numpy"),
        depth=INSTALL,
        explains=("numpy-abi",),
    ),
    Kind(
        "clashing-wheels",
        "",
        "They share the folder onnxruntime/, so the wheel that was installed last overwrote the other's files.",
        "Uninstall them all, and then install only one:",
        (),
        depth=INSTALL,
        explains=("provider-missing", "onnxruntime-broken"),
        inferred=_both_wheels,
        refine=_which_wheels,
    ),
    Kind(
        "onnxruntime-broken",
        "The onnxruntime package is incomplete",
        "Its folder is there, and its contents are not.",
        "Uninstall every build, and then install one:",
        (
            "module 'onnxruntime' has no attribute {name}",
            "cannot import name '{name}' from 'onnxruntime' (unknown location)",
            "No module named 'onnxruntime.capi",
        ),
        pip("uninstall -y onnxruntime onnxruntime-gpu", "install onnxruntime"),
        "One of two clashing wheels was uninstalled, and took the shared files with it.",
        when=lambda values: (
            values.get("name", "SessionOptions")
            in ("InferenceSession", "SessionOptions", "get_available_providers", "get_device", "__version__")
        ),
        depth=INSTALL,
    ),
    Kind(
        "onnxruntime-native",
        "ONNX Runtime's native library does not load",
        "The Python package is there, and the system refuses its compiled part or lacks a library for it.",
        "Upgrade onnxruntime. On Windows, also install the current Visual C++ runtime.",
        (
            "DLL load failed while importing onnxruntime_pybind11_state",
            "onnxruntime_pybind11_state ... cannot enable executable stack",
        ),
        pip("install --upgrade onnxruntime"),
        depth=INSTALL,
    ),
    Kind(
        "torch-too-old",
        "This torch is older than the code needs",
        "The code uses {op|enable_gqa}, which came with a later release.",
        "Upgrade torch, or use an older release of the library that makes the call.",
        (
            "module 'torch.nn.functional' has no attribute '{op}'",
            "module 'torch' has no attribute '{op}'",
            "scaled_dot_product_attention() got an unexpected keyword argument 'enable_gqa'",
        ),
        when=lambda values: values.get("op", "rms_norm").startswith(_NEWER),
        depth=INSTALL,
        cells=lambda seen: [Named("torch", "cpu", USUAL, seen.values.get("op", "grouped_query_attention"))],
    ),
]
