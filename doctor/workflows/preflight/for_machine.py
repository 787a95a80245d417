"""``preflight`` for a machine that is not here."""

import os
from collections.abc import Sequence

from doctor.diagnosis import predictions
from doctor.evaluation.evaluation import path_for
from doctor.report import Finding, Severity
from doctor.reports import machines
from doctor.reports.result import Result, judged
from doctor.wording import place, title_of
from doctor.workflows.preflight import arguments
from doctor.workflows.preflight.cells import family
from doctor.workflows.preflight.passes import findings_of, with_accuracy
from matrix.catalog import Catalog
from matrix.errors import UsageError
from matrix.session import MODEL_SECONDS, Session, Settings
from matrix.target_machine import TargetMachine
from probes.api.models import Target
from probes.api.outcome import Outcome, Status
from probes.backends import BACKENDS
from probes.backends.torch import BACKEND as TORCH
from probes.backends.torch import dry_run, live
from probes.backends.torch.dry_run import TrainingOptions


def _device_there(machine: TargetMachine, backend: str, device: str | None) -> str:
    chosen = family(device) if device else machine.accelerator(backend)
    if problem := machine.backend(backend).why_unavailable(chosen):
        raise UsageError(
            f"{BACKENDS[backend].title} on {place(chosen)} cannot be judged for {machine.name}: {problem}."
        )
    return chosen


def _in_torch_there(
    model: object, example: object, dtype: str | None, device: str, training: TrainingOptions, machine: TargetMachine
) -> Result:
    """The kernels that this CPU lacks are not the question, and its pass goes on without them."""
    found = dry_run.run_as_if_on(device, model, example, dtype, training)
    faults, note = [fault for fault in found.faults if fault.kind != "no-kernel"], ""
    if not (faults or training.autocast):
        on_cpu, note = with_accuracy(model, example, found._replace(device="cpu", faults=[]))
        faults = [fault for fault in on_cpu.faults if fault.kind != "no-kernel"]
    target = Target(TORCH.name, device, training.autocast or found.dtype)
    ops = predictions.look_up(machine, target, found.uses)
    findings = findings_of(found._replace(faults=faults)) + predictions.findings(
        machine, [(target, ops)], Severity.ERROR
    )
    return _predicted(type(model).__name__, target, machine, findings, note, cells=predictions.outcomes(ops))


def _predicted(
    name: str, target: Target, machine: TargetMachine, findings: list[Finding], note: str, cells: Sequence[Outcome] = ()
) -> Result:
    """An op of which nothing is known blocks nothing, and is listed."""
    where = f"{machine.where}, with {title_of(target)} in {target.dtype}"
    findings = [one._replace(severity=Severity.INFO) if one.id == "op-unknown" else one for one in findings]
    is_blocked = any(one.severity is Severity.ERROR for one in findings)
    good = f"Nothing known blocks {name} {where}"
    bad = f"{name} would not work {where}" if is_blocked else f"{good}, but there is a warning"
    result = judged("preflight", good, bad, findings, [note])
    result.cells = cells
    result.paths = [path_for(target, Status.UNSUPPORTED if is_blocked else Status.UNVERIFIED)]
    result.about(machine)
    return result


def _on_backend_there(model: object, example: object, target: Target, machine: TargetMachine) -> Result:
    from doctor.workflows.preflight.export import try_export

    name = type(model).__name__
    with (
        Session(Settings(timeout=MODEL_SECONDS)) as session,
        live.in_place(model, example, "float32", "cpu", False) as spec,
    ):
        path, findings = try_export(session, name, spec, target, machine)
    result = _predicted(name, target, machine, findings, "")
    result.environment, result.paths = session.environment, [path]
    return result


def preflight(
    model: object,
    example: object,
    dtype: object,
    device: str | None,
    training: TrainingOptions,
    backend: str | None,
    name: str | os.PathLike[str],
) -> Result:
    """Unless they are named: torch if the machine has it, and its accelerator if it has one."""
    machine = machines.named(name, Catalog())
    backend = backend or machine.backends[0]
    device = _device_there(machine, BACKENDS[backend].runtime, device)
    if backend == TORCH.name:
        own = None if dtype is None else arguments.float_dtype(dtype)
        return _in_torch_there(model, example, own, device, training, machine)
    if training.backward or training.autocast:
        raise UsageError(
            f"backward and autocast are torch's, and {machine.name} is judged with {BACKENDS[backend].title}."
        )
    target = Target(backend, device, arguments.dtype_for(backend, dtype) or "float32")
    return _on_backend_there(model, example, target, machine)
