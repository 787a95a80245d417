"""What a program's ops would meet on a machine that is not here."""

import re
from collections.abc import Sequence

from doctor.diagnosis import predictions
from doctor.diagnosis.predictions import OpPrediction
from doctor.report import Finding, Severity
from matrix.errors import UsageError
from matrix.target_machine import TargetMachine
from probes.api.faults import Fault
from probes.api.models import Target
from probes.api.op_uses import OpUse
from probes.backends.onnxruntime import BACKEND as ONNX_RUNTIME
from probes.backends.torch import BACKEND as TORCH
from probes.watch.events import OtherMachine, Uncaught

_NO_DEVICE = re.compile(
    "dummy base class|without (ATen_cuda|MPS backend)|Cannot (get|initialize) CUDA|no NVIDIA driver"
)


def _target(machine: TargetMachine, dtype: str = "float32") -> Target:
    return Target(TORCH.name, machine.accelerator(TORCH.name), dtype)


def for_the_watcher(machine: TargetMachine) -> OtherMachine:
    if not machine.has_cells(TORCH.name):
        why = f"run --for holds a program's torch ops against a machine, and {machine.name} has no cells for torch"
        raise UsageError(f"{why}. For a model, use: doctor check MODEL --for {machine.name}")
    target = _target(machine, "bfloat16")
    return OtherMachine(machine.name, target.device, machine.why_no_tensors(target.cell("")) is None)


def applies_there(fault: Fault, machine: TargetMachine) -> bool:
    """This machine's kernels, speed and devices are not the question."""
    backend = {"device-unavailable": TORCH.name, "provider-lost": ONNX_RUNTIME.name}.get(fault.kind)
    if backend:
        info = machine.backend(backend)
        return not info.problem and bool(info.why_unavailable(fault.device))
    return fault.kind not in ("no-kernel", "slow-dtype")


def needs_the_device(error: Uncaught, machine: TargetMachine) -> bool:
    """The program ended on a call that only the real device answers, which says nothing about that machine."""
    device = machine.accelerator(TORCH.name)
    files = re.findall(r'File "(.+?)", line', error.traceback.replace("\\", "/"))
    return device != "cpu" and (f"/torch/{device}/" in "".join(files[-1:]) or bool(_NO_DEVICE.search(error.message)))


def is_never_moved(uses: Sequence[OpUse]) -> bool:
    return bool(uses) and all(use.stays_on_cpu for use in uses)


def look_up(uses: Sequence[OpUse], machine: TargetMachine) -> list[OpPrediction]:
    """A program that moves nothing to the device is judged as if it moved everything."""
    moved = [use._replace(stays_on_cpu=False) for use in uses] if is_never_moved(uses) else uses
    return predictions.look_up(machine, _target(machine), moved)


def findings(ops: Sequence[OpPrediction], machine: TargetMachine) -> list[Finding]:
    """One for each line that would fail, as for the other faults of a program."""
    by_line: dict[object, list[OpPrediction]] = {}
    for one in ops:
        by_line.setdefault(one.use.where[:1] if one.fails else None, []).append(one)
    target = _target(machine)
    return [
        one for group in by_line.values() for one in predictions.findings(machine, [(target, group)], Severity.ERROR)
    ]
