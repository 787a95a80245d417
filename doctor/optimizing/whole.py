"""From an order to its report and its folder, for one model or for each network of a pipeline."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any, TextIO

from doctor import gates
from doctor.findings import diagnose
from doctor.models import inputs, made_up, opened, recorded
from doctor.models.given import is_text
from doctor.models.inputs import Calls
from doctor.models.opened import Opened
from doctor.models.source import is_function
from doctor.optimizing import folder, optimizer, samples
from doctor.optimizing.destination import Destination
from doctor.optimizing.job import Job, Result
from doctor.optimizing.order import Order
from doctor.pipes import unread
from doctor.preflighting.data import findings_of_calls
from doctor.report import ERROR, INFO, Finding, Path, Report
from doctor.reports.text import printable
from doctor.wording import gist, typed
from matrix.errors import UsageError
from matrix.lab import Lab
from probes.backends import BACKENDS
from probes.backends.usage import literal
from probes.models import calls
from probes.outcome import EMULATED, OK, SKIPPED, UNAVAILABLE, UNVERIFIED

Say = Callable[[str], None]
_COREML = "coreml"


def _with_inputs(lab: Lab, order: Order, source: dict[str, object], given: str | None) -> tuple[Opened, Calls]:
    model = opened.open_model(lab, order.name, source)
    found = inputs.gather(lab, model, given, order.shapes, samples.MOST, samples.TEXTS_IN_A_CALL, order.inputs_name)
    return model, found


def _parts(lab: Lab, order: Order, say: Say) -> dict[str, tuple[Opened, Calls]]:
    source = order.source
    networks = opened.networks(lab, order.name, source)
    wanted = [source["component"]] if source.get("component") in networks else networks
    prompts = not order.inputs or is_text(order.inputs)
    if not networks or (source["component"] and not (prompts and source["component"] in networks)):
        every = {"every_axis": True} if source.get("kind") == "factory" else {}
        return {"": _with_inputs(lab, order, {**source, **every}, order.inputs)}
    if not prompts:
        raise UsageError(f"{order.name} is a pipeline: give a text file of prompts, or pick a part with --component.")
    try:
        found = recorded.record(lab, order.name, source, wanted, order.inputs, say)
    except UsageError:
        if order.inputs:
            raise
        found = {part: _with_inputs(lab, order, {**source, "component": part}, None) for part in wanted}
    if not found:
        raise UsageError(f"the pipeline {order.name} does not use {wanted[0]}.")
    return {"": found[wanted[0]]} if source["component"] else found


def _data_findings(order: Order, model: Opened, given: Calls) -> list[Finding]:
    if not order.inputs or given.groups:
        return []
    own = given.paths[: len(given.paths) - given.resized]
    findings = findings_of_calls(map(calls.load, own), model.inputs)
    if grave := next((finding for finding in findings if finding.severity == ERROR), None):
        bad = next((name for name, path in zip(given.names, own, strict=True) if _is_grave(path, model)), "")
        raise UsageError(f"cannot use {bad or order.inputs_name or order.inputs}: {gist(grave.title)}.")
    return findings


def _is_grave(path: str, model: Opened) -> bool:
    return any(finding.severity == ERROR for finding in findings_of_calls([calls.load(path)], model.inputs))


def _fits(path: str, model: Opened) -> bool:
    call = calls.load(path)
    return all(made_up.fits(call[port.name].shape, port) for port in model.inputs)


def _with_fewer_axes(job: Job, order: Order, result: Result) -> Result:
    """Eager torch takes more sizes than an export does. If none kept them all, only the batch stays dynamic."""
    exported = [path for path in result.paths if path.backend != "torch" and path.status not in (SKIPPED, UNAVAILABLE)]
    if job.goal.dry_run or not exported or any(path.status in (OK, EMULATED, UNVERIFIED) for path in exported):
        return result
    model = opened.open_model(job.lab, order.name, {**job.model.source, "every_axis": False})
    own = [*job.samples.verification, *job.samples.calibration]
    if model.inputs == job.model.inputs or not all(_fits(path, model) for path in own):
        return result
    job.say("no export keeps every axis dynamic: trying with only the batch")
    odd = inputs.gather(job.lab, model, job.samples.usual).paths[1:]
    odd += [path for path in job.samples.odd if _fits(path, model)]
    result = optimizer.optimize(job._replace(model=model, samples=job.samples._replace(odd=odd)))
    note = "Only the batch is dynamic: no export kept the other axes so."
    return result._replace(notes=[*result.notes, *[note] * bool(result.chosen)])


def _for_coreml(order: Order) -> Order:
    """A budget of bits, or a target, asks for Core ML."""
    if not (order.goal.bits or order.goal.target):
        return order
    if set(order.filters.backends) - {_COREML}:
        raise UsageError(f"--{'bits' if order.goal.bits else 'target'} is for --backend {_COREML} alone.")
    return order._replace(filters=order.filters._replace(backends=[_COREML]))


def _palettizer(order: Order) -> Any:
    """Core ML by itself has a search of its own, which needs no Mac."""
    return import_module("doctor.palettizing.entry") if set(order.filters.backends) == {_COREML} else None


def _optimize(job: Job, order: Order) -> Result:
    if palettizer := _palettizer(order):
        return Result(*palettizer.optimize(job))
    result = optimizer.optimize(job)
    return _with_fewer_axes(job, order, result) if job.model.source.get("every_axis") else result


def _results(lab: Lab, order: Order, draft: str, say: Say) -> Iterator[tuple[str, Result]]:
    parts = _parts(lab, order, say)
    checked = {name: _data_findings(order, *part) for name, part in parts.items()}
    for name, (model, given) in parts.items():
        divided = samples.divide(lab, model, given, order.inputs and (order.inputs_name or order.inputs))
        place = os.path.join(draft, name) if name and draft else draft
        if place:
            os.makedirs(place, exist_ok=True)
        told = (lambda line, name=name: say(f"{name}: {line}")) if name else say
        result = _optimize(Job(lab, model, divided, order.goal, order.filters, order.logits, place, told), order)
        findings, notes = [*result.findings, *checked[name]], list(result.notes)
        if result.chosen:
            calibrated = samples.is_calibrated(result.chosen.backend)
            findings, notes = findings + divided.findings(calibrated), [divided.note(calibrated), *notes]
        yield name, result._replace(findings=findings, notes=notes)


def _placed(path: Path, result: Result, name: str, output: str) -> Path:
    """With its component, and if it won, with its folder and the code that loads it."""
    placed = path._replace(component=name)
    if path is not result.chosen or not output:
        return placed
    artifact = os.path.join(output, name) if name else output
    imports, where = literal(artifact)
    code = f"{imports}import doctor\noutputs = doctor.load({where})(**inputs)"
    if path.status == UNVERIFIED:
        code = f"doctor check {typed(artifact)}  # on a Mac"
    return placed._replace(code=code, measured={**(path.measured or {}), "artifact": artifact})


def _report(lab: Lab, order: Order, results: dict[str, Result], written: bool) -> Report:
    output, title = order.output * written, os.path.basename(order.name.rstrip("/\\"))
    chosen = {name: _placed(one.chosen, one, name, output) for name, one in results.items() if one.chosen and written}
    plans = all(any((path.measured or {}).get("planned") for path in one.paths) for one in results.values())
    told = {name: one for name, one in results.items() if written or order.goal.dry_run or not one.chosen}
    findings = [
        finding._replace(title=f"{name}: {finding.title}".removeprefix(": "))
        for name, one in results.items()
        for finding in one.findings
    ]
    shared = set.intersection(*(set(one.notes) for one in told.values()))
    said = (note if note in shared else f"{name}: {note}" for name, one in told.items() for note in one.notes)
    notes = list(dict.fromkeys(said))
    return Report(
        "optimize",
        written or (order.goal.dry_run and plans),
        "\n".join(f"{name or title} {one.verdict}" for name, one in told.items()),
        lab.environment,
        findings + [one for one in diagnose(lab.environment, [], lab.catalog) if one.severity != INFO or not written],
        list({outcome.cell: outcome for one in results.values() for outcome in one.cells}.values()),
        [_placed(path, one, name, output) for name, one in results.items() for path in one.paths],
        next(iter(chosen.values()), None),
        {
            "model": order.name,
            "output": output or None,
            "goal": order.goal.to_json(),
            "notes": [*notes, f"Wrote {output}." if written else "Nothing was written."],
            "repairs": [{"summary": what, "nodes": nodes} for one in told.values() for what, nodes in one.repairs],
            "components": {name: path.to_json() for name, path in chosen.items() if name},
            "native": order.goal.native,
        },
    )


def _refused(lab: Lab, order: Order) -> str:
    """A sentence on what was asked for and is not here, or nothing."""
    filters = order.filters
    for name in BACKENDS if filters.devices else filters.backends_asked():
        if filters.admit(name) and (name in filters.backends or name != _COREML):
            lab.backend(name)
    absent = gates.absent(filters._replace(backends=filters.backends_asked()), lab.environment)
    return absent or gates.required(lab, order.required, order.goal.native)[1]


def _tell(stream: TextIO | None, line: str) -> None:
    if stream:
        with unread(stream):
            print(printable(line), file=stream, flush=True)


def fulfil(lab: Lab, order: Order, progress: TextIO | None) -> Report:
    say = partial(_tell, progress)
    order = _for_coreml(order)
    if palettizer := _palettizer(order):
        palettizer.check_order(lab, order.goal)
    named = filter(None, (order.source.get("path"), order.source.get("target"), order.inputs))
    own = [os.path.expanduser(text.rpartition(":")[0] if is_function(text) else text) for text in named]
    destination = Destination(order.output, own)
    with nullcontext() if order.goal.dry_run else destination:
        destination.check()
        if refusal := _refused(lab, order):
            return _report(lab, order, {"": Result(f"cannot be optimized. {refusal}")}, False)
        try:
            results = dict(_results(lab, order, "" if order.goal.dry_run else destination.draft, say))
        except opened.CannotRun as error:
            results = {"": Result(f"cannot be optimized: {gist(str(error), 400)}")}
        if written := all(result.chosen for result in results.values()):
            if "" not in results:
                folder.describe_pipeline(destination.draft, order.name, list(results))
            destination.commit()
    return _report(lab, order, results, written)
