"""``doctor check MODEL``: which paths a model can take here, and which nodes block the others."""

from __future__ import annotations

import os
from argparse import Namespace
from typing import NamedTuple

from doctor import gates, paths
from doctor.commands import filters_of, open_lab
from doctor.findings import diagnose
from doctor.models import source as sources
from doctor.optimizing import manifest
from doctor.report import ERROR, WARNING, Finding, Path, Report
from doctor.wording import count, gist, listed, typed
from matrix.errors import UsageError
from matrix.lab import Lab
from matrix.selection import Filters
from probes.backends import BACKENDS
from probes.outcome import SKIPPED, UNVERIFIED, Outcome

MODEL_SECONDS = 600.0
_HUB_FILES = ("config.json", "model_index.json")


class Checked(NamedTuple):
    paths: list[Path]
    chosen: Path | None
    findings: list[Finding]
    cells: list[Outcome]
    notes: list[str]


def warm(lab: Lab, source: sources.Source, filters: Filters) -> None:
    """The workers import their backends while this process imports ``onnx`` and reads the model."""
    opening = [name for name, spec in BACKENDS.items() if source["format"] in spec.opens and not spec.needs]
    lab.warm([name for name in opening if filters.admit(name)], needed=True)


def _repair_command(options: Namespace, path: str) -> str:
    stem, extension = os.path.splitext(os.path.basename(path))
    flags = [f"--{name} {typed(value)}" for name in ("inputs", "python") if (value := getattr(options, name))]
    flags += [
        f"--{name} {typed(values[0])}" for name in ("backend", "device") if len(values := getattr(options, name)) == 1
    ]
    return " ".join(["doctor repair", typed(path), "-o", typed(f"{stem}.repaired{extension}"), *flags])


def _check(lab: Lab, options: Namespace, source: sources.Source, filters: Filters, component: str) -> Checked:
    warm(lab, source, filters)
    from doctor.checking import faults
    from doctor.checking.survey import Surveyor
    from doctor.models import inputs, opened

    try:
        model = opened.open_model(lab, options.model, source)
    except opened.CannotRun as error:
        lost = not os.path.isfile(f"{os.path.splitext(source['path'])[0]}.bin")
        fault = faults.Fault(
            "missing-weights" if lost else "model-fails", detail=gist(str(error), 400), target="OpenVINO"
        )
        return Checked([], None, faults.fold([(fault, "")], ERROR), [], [])
    # In a pipeline the user's texts suit only the text encoders.
    suits = not component or any(port.name == "input_ids" for port in model.inputs)
    shapes = [
        text
        for text in options.shape
        if not component or text.rpartition("=")[0] in (port.name for port in model.inputs)
    ]
    given = inputs.gather(lab, model, options.inputs if suits else None, shapes)
    survey = Surveyor(lab, model, given, filters, options.logits).run()
    considered, chosen = paths.choose(
        [verdict.path._replace(component=component) for verdict in survey.verdicts],
        filters.backends_asked(),
        options.native,
    )
    repair = _repair_command(options, source["path"]) if model.graph else ""
    met = list(zip(survey.verdicts, considered, strict=True))
    findings = faults.fold(
        ((fault, path.id) for verdict, path in met for fault in verdict.faults),
        WARNING if chosen else ERROR,
        repair,
        given.made_up,
        lab.environment,
    )
    findings += faults.fold(
        ((fault, path.id) for verdict, path in met for fault in verdict.warnings), WARNING, repair, given.made_up
    )
    notes = [given.note, *[f"The model is in {model.dtype}, and was checked as it is."] * (model.dtype != "float32")]
    if component:
        findings = [finding._replace(title=f"{component}: {finding.title}") for finding in findings]
    return Checked(
        considered, chosen, findings, survey.cells, [f"{component}: {note}".removeprefix(": ") for note in notes]
    )


def _is_written(folder: str) -> bool:
    """By ``optimize``, even if its manifest is damaged. A hub model's folder may hold a manifest of its own."""
    present = {name for name in (manifest.NAME, *_HUB_FILES) if os.path.isfile(os.path.join(folder, name))}
    return present == {manifest.NAME} or (manifest.NAME in present and manifest.is_result(folder))


def _check_written(lab: Lab, options: Namespace, folder: str, filters: Filters) -> dict[str, Checked]:
    """To name a Core ML folder is to ask for Core ML."""
    from doctor.checking import written

    results = {}
    places = written.parts(folder, options.component)
    for name, part in {name: written.Written(lab, place, options, name) for name, place in places.items()}.items():
        path, findings = part.check(filters)
        considered, chosen = paths.choose([path], [path.backend], options.native)
        notes = [f"{name}: {note}".removeprefix(": ") for note in part.notes]
        results[name] = Checked(considered, chosen, findings, [], notes)
    return results


def _verdict(name: str, results: dict[str, Checked]) -> str:
    if blocked := [component for component, result in results.items() if not result.chosen]:
        tried = [path for component in blocked for path in results[component].paths if path.status != SKIPPED]
        nodes = {node for component in blocked for finding in results[component].findings for node in finding.nodes}
        where = f"with {paths.describe(tried[0])}" if len(tried) == 1 else "on any path that was tried"
        return f"{listed(component or name for component in blocked)} does not work {where}" + (
            f": {count(len(nodes), 'node')} to blame" if nodes else ""
        )
    return "; ".join(
        f"{component or name} converts for {paths.describe(path)}, and cannot be run here"
        if path.status == UNVERIFIED
        else f"{component or name} works: use {paths.describe(path)}"
        for component, result in results.items()
        if (path := result.chosen)
    )


def run(options: Namespace) -> Report:
    from doctor.models.opened import parts

    folder = os.path.expanduser(options.model)
    is_written = _is_written(folder)
    source = {} if is_written else sources.resolve(options.model, options.trust, options.task, options.component)
    with open_lab(options, MODEL_SECONDS) as lab:
        filters = filters_of(options).checked(lab.catalog)
        required, unmet = gates.required(lab, options.require, options.native)
        if is_written:
            results = _check_written(lab, options, folder, filters)
        else:
            found = parts(lab, options.model, source)
            results = {name: _check(lab, options, part, filters, name) for name, part in found.items()}
    considered = [path for result in results.values() for path in result.paths]
    findings = [finding for result in results.values() for finding in result.findings]
    if not findings and all(path.status == SKIPPED for path in considered):
        raise UsageError(
            f"no path fits {options.model} and these filters"
            + (f": {considered[0].id} is out, as {considered[0].reason}." if considered else ".")
        )
    cells = {
        outcome.cell: outcome
        for outcome in (*required, *(outcome for result in results.values() for outcome in result.cells))
    }
    chosen = [result.chosen for result in results.values()]
    failure = unmet or gates.absent(filters._replace(backends=filters.backends_asked()), lab.environment)
    return Report(
        "check",
        ok=all(chosen) and not failure,
        verdict=failure
        or _verdict(
            os.path.basename(options.model.rstrip("/\\")) if source.get("kind") != "hub" else options.model, results
        ),
        environment=lab.environment,
        findings=findings
        + [
            finding
            for finding in diagnose(lab.environment, [], lab.catalog)
            if finding.severity != "info" or not any(chosen)
        ],
        cells=list(cells.values()),
        paths=considered,
        chosen=chosen[0] if all(chosen) else None,
        details={
            "model": options.model,
            "notes": [note for result in results.values() for note in result.notes],
            "components": {name: one.chosen.to_json() for name, one in results.items() if name and one.chosen},
            "native": options.native,
        },
    )
