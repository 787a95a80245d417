"""Devices that are there and cannot be used, or that compute otherwise than expected."""

import os
import re
from collections.abc import Iterator, Sequence

from doctor.diagnosis.cuda_builds import OLDEST_DRIVER, CudaSetup
from doctor.diagnosis.evidence import Evidence
from doctor.report import Finding, Severity
from doctor.wording import count, gist, listed, place, some
from matrix.environment import Environment
from probes.api.backend import Device
from probes.api.outcome import FAILURES
from probes.backends import BACKENDS
from probes.backends.torch import CUDA_STARTUP
from probes.runtime.gpus import capabilities

_LIBRARY = re.compile(
    r"([\w.+-]+\.so[\d.]*): cannot open shared object|depends on \"([\w.-]+\.dll)\"|Library not loaded: (\S+)"
)
_UNSET = "set CUDA_VISIBLE_DEVICES=" if os.name == "nt" else "unset CUDA_VISIBLE_DEVICES"
#: What torch says when CUDA does not start, and the fix. None of these is mended by another build of torch.
_STARTUP_FIXES = {
    "Error 802": "A service is not ready. On a machine with NVSwitch, start it: systemctl start nvidia-fabricmanager",
    "Error 803": "The driver's kernel module and its libraries are of different versions. Reboot, or reinstall it.",
    "Error 804": "A compatibility library stands in for the driver's, and this card does not take it. "
    "Reboot after a driver update, or take the cuda-compat folder off the library path.",
    "CUDA unknown error": "That follows a suspend or a driver update. Reload the module nvidia_uvm, or reboot.",
}


def cuda_setup(environment: Environment) -> CudaSetup:
    gpus, torch = environment.machine.gpus, environment.backends.get("torch")
    built_for = (torch.build or {}).get("cuda") if torch else None
    if not torch and "nvidia-cudnn-cu12" in environment.stack.packages and "torch" in environment.stack.packages:
        built_for = "12"
    return CudaSetup(gpus[0].driver if gpus else "", min(capabilities(), default=None), built_for or "")


def _reinstall_torch(evidence: Evidence) -> str:
    return evidence.pip(cuda_setup(evidence.environment).torch(evidence.environment.stack.packages))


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


def _startup_remedy(evidence: Evidence, reason: str) -> tuple[str, str]:
    if fix := next((fix for words, fix in _STARTUP_FIXES.items() if words in reason), ""):
        return fix, ""
    setup = cuda_setup(evidence.environment)
    needed = OLDEST_DRIVER.get(int(setup.torch_cuda.partition(".")[0]), 0)
    if "too old" in reason or (setup.driver_major or needed) < needed:
        return "The driver is too old for it. Update it, or install the build that fits:", _reinstall_torch(evidence)
    return "The driver is new enough. In a container, pass the GPU in, as with --gpus all. Otherwise reboot.", ""


def _did_not_start(device: Device) -> bool:
    return CUDA_STARTUP in device.problem


def torch_without_the_gpu(evidence: Evidence) -> Iterator[Finding]:
    torch, gpus = evidence.environment.backends.get("torch"), evidence.environment.machine.gpus
    if not torch or torch.build is None or not gpus:
        return
    if (device := torch.device("cuda")) and not _did_not_start(device):
        return
    title, gpu, reason = "torch cannot use your GPU", gpus[0], device.problem if device else ""
    if not torch.build.get("cuda"):
        kind = "ROCm" if torch.build.get("hip") else "CPU"
        cause = f"This is the {kind} build of torch ({torch.version}), but the machine has a GPU: {gpu.name}."
        fix = "Reinstall torch from its CUDA index:"
        command = _reinstall_torch(evidence)
        yield Finding("torch-cpu-build", Severity.WARNING, title, cause + _meanwhile(evidence), fix, command)
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        cause = f"CUDA_VISIBLE_DEVICES is '{visible}', which hides the {gpu.name}."
        yield Finding("gpu-hidden", Severity.INFO, title, cause, "If you did not mean that:", _UNSET)
    else:
        cause = (
            f"torch {torch.version} is built for CUDA {torch.build['cuda']}, and finds no device, "
            f"though the machine has a GPU: {gpu.name} with driver {gpu.driver}."
        )
        cause += f" It says: {gist(reason, 400)}" if reason else ""
        fix, command = _startup_remedy(evidence, reason)
        yield Finding("torch-cuda-unavailable", Severity.WARNING, title, cause + _meanwhile(evidence), fix, command)


def _why(device: Device) -> str:
    if missing := _LIBRARY.search(device.problem):
        return f"{device.name} lacks {next(filter(None, missing.groups()))}"
    return f"{device.name}: {gist(device.problem, 300)}"


def _remedy(evidence: Evidence, backend: str, broken: Sequence[Device]) -> tuple[str, str]:
    names, gpus = {device.name for device in broken}, evidence.environment.machine.gpus
    if backend == "torch" and gpus:
        return "Install a build that has kernels for this GPU:", _reinstall_torch(evidence)
    if backend != "onnxruntime" or not names & {"cuda", "tensorrt"}:
        return "Install or update the device's driver, or use the CPU.", ""
    if not gpus:
        advice = "nvidia-smi shows no GPU. If there is one, install its driver; if not, use the CPU build:"
        return advice, evidence.pip("uninstall -y onnxruntime-gpu", "install onnxruntime")
    setup = cuda_setup(evidence.environment)
    if setup.newest_cuda < 12:
        return f"Update the driver to {OLDEST_DRIVER[12]} or later, which its CUDA libraries need.", ""
    if "cuda" in names:
        advice = "Install the CUDA libraries, and call onnxruntime.preload_dlls() (from 1.21) before a session:"
        return advice, evidence.pip(setup.onnxruntime())
    advice = "Use the CUDA provider, or install TensorRT and import tensorrt_libs before a session:"
    return advice, evidence.pip(setup.tensorrt(broken[0].problem))


def devices_that_do_not_load(evidence: Evidence) -> Iterator[Finding]:
    told: set[Device] = set()  # NNCF lists OpenVINO's devices again
    for name, info in evidence.environment.backends.items():
        broken = [device for device in info.devices if device.problem and device not in told]
        if evidence.environment.machine.gpus:  # then torch_without_the_gpu tells of it
            broken = [device for device in broken if not _did_not_start(device)]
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
    """Only for a device that was asked about. The NPU has no float32."""
    asked = {outcome.cell[:2] for outcome in evidence.outcomes}
    for name, info in evidence.environment.backends.items():
        for device in info.devices:
            if device.default_dtype and (name, device.name) in asked and not device.name.startswith("npu"):
                yield Finding(
                    "default-precision",
                    Severity.INFO,
                    f"{BACKENDS[name].title} runs float32 models in {device.default_dtype} on {place(device.name)}",
                    "That is its default for this device. The float32 cells asked for float32 by name.",
                    "Where results must match float32:",
                    f'core.compile_model(model, "{device.name.upper()}", {{"INFERENCE_PRECISION_HINT": "f32"}})',
                )
