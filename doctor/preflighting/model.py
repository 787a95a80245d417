"""``preflight``: all that a model would meet in a dtype, on a device or on its way to a backend."""

from __future__ import annotations

from typing import Any

from doctor.preflighting import incidents, live
from doctor.preflighting.cells import absence, family
from doctor.preflighting.shown import Result, judged
from doctor.report import ERROR, Finding
from doctor.wording import count, place
from matrix import machine
from matrix.catalog import Catalog
from matrix.errors import UsageError
from matrix.lab import Lab, Settings
from matrix.selection import checked, is_glob
from probes import dtypes
from probes.backends import BACKENDS
from probes.outcome import UNVERIFIED

_EXPORT_SECONDS = 600.0
_ON_META = "Tensors on meta have no values and need no kernels, so only shapes, dtypes and devices were checked."


def _unused_gpu(findings: list[Finding], device: str) -> list[Finding]:
    """Half precision on the CPU is seldom meant: the cause may be a build of torch that cannot see the GPU."""
    if device != "cpu" or not any(finding.id == "no-kernel" for finding in findings) or not machine.examine().gpus:
        return []
    from doctor.findings import diagnose

    with Lab(Settings(jobs=1)) as lab:
        lab.backend("torch")
        return diagnose(lab.environment, [], lab.catalog)


def _stuck_on_meta(found: Any) -> list[Finding]:
    places = {device for _, device in (*found.inputs.values(), *found.weights)}
    if (
        "meta" not in places
        or found.device == "meta"
        or any(seen.incident.kind == "mixed-devices" for seen in found.seen)
    ):
        return []
    cause = f"Tensors on meta hold no values, so they cannot be moved to {place(found.device)}."
    return [
        Finding("device-mismatch", ERROR, "The model or an input is on the meta device", cause, "Load real values.")
    ]


def _result(name: str, does: str, where: str, findings: list[Finding], *notes: str) -> Result:
    places = {node for finding in findings for node in finding.nodes}
    blame = f": {count(len(places), 'module')} to blame" if places else ""
    return judged("preflight", f"{name} {does}s {where}", f"{name} does not {does} {where}{blame}", findings, notes)


def _in_torch(
    rehearsal: Any, model: object, example: object, dtype: str | None, device: str | None, backward: bool
) -> Result:
    name, does = type(model).__name__, "train" if backward else "run"
    if device and (absent := live.device_findings(rehearsal, device)):
        return _result(name, does, f"on {place(device)}", absent, "The model was not run.")
    found = rehearsal.rehearse(model, example, dtype, device, backward)
    findings = incidents.findings_of(found) + _stuck_on_meta(found)
    where = f"in {found.dtype} on {place(found.device)}"
    return _result(
        name, does, where, findings + _unused_gpu(findings, found.device), _ON_META * (found.device == "meta")
    )


def _for_export(finding: Finding, dtype: str) -> Finding:
    """An exporter traces the model, so the detours of ``fallbacks`` would end up in the file."""
    if finding.id != "no-kernel":
        return finding
    convert = "doctor repair model.onnx -o model.fp16.onnx --dtype float16" * (dtype == "float16")
    return finding._replace(
        cause=f"The export runs the model in its own dtype.\n{finding.cause}",
        fix="Export it in float32, in which these ops run (checked)" + (", and convert the file:" if convert else "."),
        command=convert,
    )


def _on_backend(
    rehearsal: Any, model: object, example: object, dtype: object, device: str, backward: bool, backend: str
) -> Result:
    from doctor.checking.bench import Target
    from doctor.preflighting import exporting

    spec, name = BACKENDS[backend], type(model).__name__
    asked = dtypes.canonical(dtype) if dtype else None if "float32" in spec.dtypes else spec.dtypes[0]
    offered = [one for one in spec.dtypes if one in dtypes.FLOATS or (one == "int8" and "quantize" in spec.offers)]
    if asked and asked not in offered:
        raise UsageError(f"{spec.title} takes no model in '{dtype}'. It takes {', '.join(offered)}.")
    shared = family(device) in BACKENDS["torch"].devices and not rehearsal.why_unavailable(device)
    home = device if shared else "cpu"
    with Lab(Settings(timeout=_EXPORT_SECONDS)) as lab:
        place_there = checked("device", family(device), lab.catalog)
        lab.warm([backend])
        found = rehearsal.rehearse(model, example, "float32" if asked == "int8" else asked, home, backward)
        target = Target(backend, place_there, asked or found.dtype)
        as_it_is = "onnx" in spec.opens  # any other converter takes float32, and narrows it itself
        findings = [
            one if backward else _for_export(one, found.dtype)
            for one in incidents.findings_of(found) + _stuck_on_meta(found)
            if as_it_is or backward or one.id != "no-kernel"
        ]
        where = f"with {target.title} in {target.dtype}"
        absent = absence(lab, backend, target.device)
        if absent or any(one.id in ("run-failure", "device-mismatch") for one in findings):
            return _result(name, "run", where, findings + absent, "The export was not tried.")
        # After a fault in a narrow dtype, the export of float32 still shows what else stands in the way.
        exported = found.dtype if as_it_is and not findings else "float32"
        path, more = exporting.tried(
            lab, model, example, exported, home, target._replace(dtype="float32") if findings else target
        )
    result = _result(name, "convert" if path.status == UNVERIFIED else "run", where, findings + more)
    if not more:
        result.details["notes"].append(f"Exported in {exported} and tried as {path.id}: {path.reason}.")
    result.environment, result.paths = lab.environment, [path]
    return result


def preflight(
    model: object,
    example_inputs: object,
    dtype: object = None,
    device: object = None,
    *,
    backward: bool = False,
    backend: str | None = None,
) -> Result:
    """Run a torch module once, and list every op that fails or overflows, with its module path.

    ``example_inputs`` is a tensor, a tuple of arguments or a dict of keywords. ``dtype`` and ``device``
    are the model's own unless named. ``backward`` adds a backward pass in training mode, and ``backend``
    the export to that backend, whose device ``device`` then is. The model is left as it was.
    """
    rehearsal = live.rehearsal_of(model, example_inputs, "preflight")
    where = live.device_name(device)
    if backend and is_glob(backend):
        raise UsageError(f"'{backend}' is a glob, and one name is needed")
    if backend and (name := checked("backend", backend, Catalog())) != "torch":
        return _on_backend(rehearsal, model, example_inputs, dtype, where or "cpu", backward, name)
    return _in_torch(
        rehearsal, model, example_inputs, None if dtype is None else live.float_dtype(dtype), where, backward
    )
