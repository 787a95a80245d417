"""Devices that are there and cannot be used, or that compute otherwise than expected."""

import os
import re
from collections.abc import Iterator, Sequence

from doctor.diagnosis.evidence import Evidence
from doctor.report import Finding, Severity
from doctor.wording import count, gist, listed, place, some
from matrix.machine import Gpu, capability
from probes.api.backend import Device
from probes.api.outcome import FAILURES
from probes.backends import BACKENDS

_LIBRARY = re.compile(
    r"([\w.+-]+\.so[\d.]*): cannot open shared object|depends on \"([\w.-]+\.dll)\"|Library not loaded: (\S+)"
)
#: The oldest driver for each of PyTorch's CUDA builds. 12.8 is the first with Blackwell kernels.
_CUDA_BUILDS = ((580, "cu130"), (570, "cu128"), (525, "cu126"), (0, "cu118"))
_UNSET = "set CUDA_VISIBLE_DEVICES=" if os.name == "nt" else "unset CUDA_VISIBLE_DEVICES"


def cuda_torch(driver: str, capability: float | None = None) -> str:
    """pip's arguments for the newest build that this driver runs, or for a usual one if it is not known."""
    major = driver.partition(".")[0]
    usable = int(major) if major.isdigit() else 525
    if capability and capability < 7.5:  # the builds for 12.8 and later have dropped such cards
        usable = min(usable, 525)
    build = next(build for oldest, build in _CUDA_BUILDS if usable >= oldest)
    return f"install --force-reinstall torch --index-url https://download.pytorch.org/whl/{build}"


def _reinstall_torch(evidence: Evidence, gpu: Gpu) -> str:
    return evidence.pip(cuda_torch(gpu.driver, capability()))


def _meanwhile(evidence: Evidence) -> str:
    on_cpu = [outcome for outcome in evidence.outcomes if outcome.cell[:2] == ("torch", "cpu")]
    cells = [outcome for outcome in on_cpu if not evidence.catalog.is_scenario(outcome.cell.op)]
    failing = [outcome.cell.op for outcome in cells if outcome.cell.dtype == "float16" and outcome.status in FAILURES]
    essential = [outcome for outcome in cells if outcome.cell.op in evidence.catalog.essential]
    working = {one.cell.dtype for one in essential} - {one.cell.dtype for one in essential if not one}
    good, text = [dtype for dtype in ("bfloat16", "float32") if dtype in working], ""
    if failing:
        text = (
            f" float16 therefore runs on the CPU, where it fails for {count(len(failing), 'op')} ({some(failing, 2)})."
        )
    return text + (f" Until it is fixed, use {listed(good, 'or')} on the CPU (checked)." if good else "")


def torch_without_the_gpu(evidence: Evidence) -> Iterator[Finding]:
    torch, gpus = evidence.environment.backends.get("torch"), evidence.environment.machine.gpus
    if not torch or torch.build is None or not gpus or torch.device("cuda"):
        return
    title, gpu = "torch cannot use your GPU", gpus[0]
    if not torch.build.get("cuda"):
        kind = "ROCm" if torch.build.get("hip") else "CPU"
        cause = f"This is the {kind} build of torch ({torch.version}), but the machine has a GPU: {gpu.name}."
        fix = "Reinstall torch from its CUDA index:"
        command = _reinstall_torch(evidence, gpu)
        yield Finding("torch-cpu-build", Severity.WARNING, title, cause + _meanwhile(evidence), fix, command)
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        cause = f"CUDA_VISIBLE_DEVICES is '{visible}', which hides the {gpu.name}."
        yield Finding("gpu-hidden", Severity.INFO, title, cause, "If you did not mean that:", _UNSET)
    else:
        cause = (
            f"torch {torch.version} is built for CUDA {torch.build['cuda']}, and finds no device, "
            f"though the machine has a GPU: {gpu.name} with driver {gpu.driver}. "
            f"Usually the driver is older than the build needs.{_meanwhile(evidence)}"
        )
        fix = "Update the driver, or install the build that fits this one:"
        yield Finding("torch-cuda-unavailable", Severity.WARNING, title, cause, fix, _reinstall_torch(evidence, gpu))


def _why(device: Device) -> str:
    if missing := _LIBRARY.search(device.problem):
        return f"{device.name} lacks {next(filter(None, missing.groups()))}"
    return f"{device.name}: {gist(device.problem, 300)}"


def _remedy(evidence: Evidence, backend: str, broken: Sequence[Device]) -> tuple[str, str]:
    names, gpus = {device.name for device in broken}, evidence.environment.machine.gpus
    if backend == "torch" and gpus:
        return "Install a build that has kernels for this GPU:", _reinstall_torch(evidence, gpus[0])
    if backend != "onnxruntime" or not names & {"cuda", "tensorrt"}:
        return "Install or update the device's driver, or use the CPU.", ""
    if not gpus:
        advice = "nvidia-smi shows no GPU. If there is one, install its driver; if not, use the CPU build:"
        return advice, evidence.pip("uninstall -y onnxruntime-gpu", "install onnxruntime")
    if "cuda" in names:
        advice = "Install the CUDA libraries, and call onnxruntime.preload_dlls() (from 1.21) before a session:"
        return advice, evidence.pip('install "onnxruntime-gpu[cuda,cudnn]"')
    needed = re.search(r"nvinfer\w*?(?:\.so\.|_)(\d+)", broken[0].problem)
    advice = "Use the CUDA provider, or install TensorRT and import it before a session:"
    return advice, evidence.pip(f'install "tensorrt=={needed[1]}.*"' if needed else "install tensorrt")


def devices_that_do_not_load(evidence: Evidence) -> Iterator[Finding]:
    told: set[Device] = set()  # NNCF lists OpenVINO's devices again
    for name, info in evidence.environment.backends.items():
        broken = [device for device in info.devices if device.problem and device not in told]
        if not broken:
            continue
        told.update(broken)
        names = [device.name for device in broken]
        # Every GPU build of ONNX Runtime lists TensorRT, which few people install.
        severity = Severity.INFO if names == ["tensorrt"] and info.device("cuda") else Severity.WARNING
        cause = "; ".join(map(_why, broken)) + "."
        cause += " A session that asks for it quietly uses another provider." if name == "onnxruntime" else ""
        title = f"{BACKENDS[name].title} lists {listed(names)} and cannot load {'it' if len(names) == 1 else 'them'}"
        yield Finding("device-does-not-load", severity, title, cause, *_remedy(evidence, name, broken))


def lowered_default_precision(evidence: Evidence) -> Iterator[Finding]:
    for name, info in evidence.environment.backends.items():
        for device in info.devices:
            if device.default_dtype and not device.name.startswith("npu"):  # it has no float32
                yield Finding(
                    "default-precision",
                    Severity.INFO,
                    f"{BACKENDS[name].title} runs float32 models in {device.default_dtype} on {place(device.name)}",
                    "That is its default for this device. The float32 cells asked for float32 by name.",
                    "Where results must match float32:",
                    f'core.compile_model(model, "{device.name.upper()}", {{"INFERENCE_PRECISION_HINT": "f32"}})',
                )
