"""``preflight``: all that a model would meet in a dtype, on a device or on its way to a backend."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from doctor.report import Finding, Severity
from doctor.reports.result import Result, judged
from doctor.wording import count, place, title_of
from doctor.workflows.preflight import arguments
from doctor.workflows.preflight.cells import absence, family
from doctor.workflows.preflight.passes import findings_of, with_accuracy
from matrix.catalog import Catalog
from matrix.errors import UsageError
from matrix.machine import examine as examine_machine
from matrix.selection import checked, is_glob
from matrix.session import MODEL_SECONDS, Session, Settings
from probes.api.models import ONNX, Target
from probes.api.outcome import Status
from probes.backends import BACKENDS
from probes.backends.torch import BACKEND as TORCH

if TYPE_CHECKING:
    from probes.backends.torch.dry_run import TrainingOptions

_ON_META = "Tensors on meta have no values and need no kernels, so only shapes, dtypes and devices were checked."
_FIRST_SCALE = 2.0**16
_ASSUMED = "AdamW with its default settings was assumed. Pass your own as optimizer=."


def _unused_gpu(findings: list[Finding], device: str) -> list[Finding]:
    """Half precision on the CPU is seldom meant: the cause may be a build of torch that cannot see the GPU."""
    if device != "cpu" or not any(finding.id == "no-kernel" for finding in findings) or not examine_machine().gpus:
        return []
    from doctor.diagnosis import diagnose

    with Session(Settings(jobs=1)) as session:
        session.backend(TORCH.name)
        return diagnose(session.environment, [], session.catalog)


def _result(name: str, does: str, where: str, findings: list[Finding], *notes: str) -> Result:
    places = {node for finding in findings for node in finding.nodes}
    blame = f": {count(len(places), 'module')} to blame" if places else ""
    good, bad = f"{name} {does}s {where}", f"{name} does not {does} {where}{blame}"
    if all(one.severity is not Severity.ERROR or one.id == "inaccurate" for one in findings):
        is_wrong = any(one.severity is Severity.ERROR for one in findings)
        bad = f"{good}, but {'gives other results' if is_wrong else 'with a warning'}{blame}"
    return judged("preflight", good, bad, findings, notes)


def _in_torch(
    model: object, example: object, dtype: str | None, device: str | None, training: TrainingOptions
) -> Result:
    from probes.backends.torch import dry_run

    name, does = type(model).__name__, "train" if training.backward else "run"
    if device and (absent := arguments.device_findings(device)):
        return _result(name, does, f"on {place(device)}", absent, "The model was not run.")
    found, note = dry_run.run(model, example, dtype, device, training), ""
    if training.autocast:
        where = f"under {training.autocast} autocast on {place(found.device)}"
    else:
        found, note = with_accuracy(model, example, found)
        where = f"in {found.dtype} on {place(found.device)}"
    findings, on_meta = findings_of(found), _ON_META if found.device == "meta" else ""
    assumed = _ASSUMED if not training.optimizer and any(one.id == "epsilon-vanishes" for one in findings) else ""
    return _result(name, does, where, findings + _unused_gpu(findings, found.device), on_meta, note, assumed)


def _for_export(finding: Finding, dtype: str) -> Finding:
    """An exporter traces the model, so what ``fallbacks`` does would end up in the file."""
    if finding.id != "no-kernel":
        return finding
    convert = "doctor repair model.onnx -o model.fp16.onnx --dtype float16" if dtype == "float16" else ""
    return finding._replace(
        cause=f"The export runs the model in its own dtype.\n{finding.cause}",
        fix="Export it in float32, in which these ops run (checked)" + (", and convert the file:" if convert else "."),
        command=convert,
    )


def _on_backend(
    model: object, example: object, dtype: object, device: str, training: TrainingOptions, backend: str
) -> Result:
    from doctor.workflows.preflight.export import try_export
    from probes.backends.torch import dry_run, live

    spec, name, backward = BACKENDS[backend], type(model).__name__, training.backward
    asked = arguments.dtype_for(backend, dtype)
    shared = family(device) in TORCH.devices and not dry_run.why_unavailable(device)
    home = device if shared else "cpu"
    with Session(Settings(timeout=MODEL_SECONDS)) as session:
        place_there = checked("device", family(device), session.catalog)
        session.warm([backend])
        found = dry_run.run(model, example, "float32" if asked == "int8" else asked, home, training)
        found, note = with_accuracy(model, example, found) if ONNX in spec.opens else (found, "")
        target = Target(backend, place_there, asked or found.dtype)
        as_it_is = ONNX in spec.opens  # any other converter takes float32, and narrows it itself
        findings = [
            one if backward else _for_export(one, found.dtype)
            for one in findings_of(found)
            if as_it_is or backward or one.id != "no-kernel"
        ]
        where = f"with {title_of(target)} in {target.dtype}"
        absent = absence(session, backend, target.device)
        if absent or any(one.id in ("run-failure", "device-mismatch") for one in findings):
            return _result(name, "run", where, findings + absent, "The export was not tried.")
        # After a fault in a narrow dtype, the export of float32 still shows what else stands in the way.
        exported = found.dtype if as_it_is and not findings else "float32"
        with live.in_place(model, example, exported, home, backward) as live_model:
            path, more = try_export(session, name, live_model, target._replace(dtype="float32") if findings else target)
    result = _result(name, "convert" if path.status == Status.UNVERIFIED else "run", where, findings + more, note)
    if not more:
        result.details["notes"].append(f"Exported in {exported} and tried as {path.id}: {path.reason}.")
    result.environment, result.paths = session.environment, [path]
    return result


def preflight(
    model: object,
    example_inputs: object,
    dtype: object = None,
    device: object = None,
    *,
    backward: bool = False,
    backend: str | None = None,
    autocast: object = None,
    optimizer: object = None,
    scaler: object = None,
    machine: str | os.PathLike[str] | None = None,
) -> Result:
    """Run a torch module once, and list every op that fails or overflows, with its module path.

    ``example_inputs`` is a tensor, a tuple of arguments or a dict of keywords. ``dtype`` and ``device``
    are the model's own unless named. ``backward`` adds a backward pass in training mode, and ``backend``
    the export to that backend, whose device ``device`` then is. ``autocast`` is the dtype of a
    ``torch.autocast`` around the forward pass. ``optimizer`` and ``scaler`` are those that the script trains
    with. They and the model are left as they were. ``machine`` is another one to answer for, as with ``--for``.
    """
    arguments.ensure_module(model, example_inputs, "preflight")
    where, training = arguments.device_name(device), arguments.training_options(backward, autocast, optimizer, scaler)
    if backend and is_glob(backend):
        raise UsageError(f"'{backend}' is a glob, and one name is needed")
    name = checked("backend", backend, Catalog()) if backend else TORCH.name
    if name != TORCH.name and training.autocast:
        raise UsageError(f"autocast is torch's own, and no export keeps it. For {name}, give a dtype.")
    if machine is not None:
        from doctor.workflows.preflight import for_machine

        if scaler is not None and not training.scale and arguments.lacks_cuda():  # it has switched itself off
            training = training._replace(scale=_FIRST_SCALE)
        return for_machine.preflight(model, example_inputs, dtype, where, training, backend and name, machine)
    if name != TORCH.name:
        return _on_backend(model, example_inputs, dtype, where or "cpu", training, name)
    return _in_torch(model, example_inputs, None if dtype is None else arguments.float_dtype(dtype), where, training)
