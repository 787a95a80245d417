"""``doctor check MODEL``: which paths a model can take here, and which nodes block the others."""

import os
from argparse import Namespace

from doctor import config
from doctor.cli.commands import criteria_of, filters_of, inputs_of, machine_of, open_session, spec_of, warm
from doctor.cli.parser import settings_for_one_model
from doctor.diagnosis import gates
from doctor.evaluation import manifest, ranking
from doctor.evaluation.results import ModelResult, report_on
from doctor.evaluation.scores import opening
from doctor.report import Path, Report
from doctor.wording import count, listed, typed
from matrix.errors import UsageError
from matrix.session import MODEL_SECONDS
from matrix.target_machine import TargetMachine
from probes.api.models import ONNX, HubModel, ModelFile, ModelSpec
from probes.api.outcome import Status


def _repair_command(options: Namespace, spec: ModelSpec | None) -> str:
    if not (isinstance(spec, ModelFile) and spec.format == ONNX):
        return ""
    stem, extension = os.path.splitext(os.path.basename(spec.path))
    flags = [
        f"--{name} {typed(value)}" for name in ("inputs", "preprocess", "python") if (value := getattr(options, name))
    ]
    flags += [
        f"--{name.replace('_', '-')} {typed(value)}"
        for name in ("columns", "custom_ops")
        for value in getattr(options, name)
    ]
    flags += [
        f"--{name} {typed(values[0])}" for name in ("backend", "device") if len(values := getattr(options, name)) == 1
    ]
    return " ".join(["doctor repair", typed(spec.path), "-o", typed(f"{stem}.repaired{extension}"), *flags])


def _advice(path: Path, machine: TargetMachine | None) -> str:
    if machine:
        unknown = (path.measured or {})["unknown"]
        caveat = f", and nothing is known of {count(len(unknown), 'op')}" if unknown else ""
        return f"meets no known obstacle {machine.where}, with {ranking.describe(path)}{caveat}"
    if path.status is Status.UNVERIFIED:
        return f"converts for {ranking.describe(path)}, and cannot be run here"
    return f"works: use {ranking.describe(path)}"


def _verdict(name: str, results: dict[str, ModelResult], machine: TargetMachine | None) -> str:
    if blocked := [component for component, result in results.items() if not result.chosen]:
        tried = [path for component in blocked for path in results[component].paths if path.status != Status.SKIPPED]
        nodes = {
            node
            for component in blocked
            for finding in results[component].findings
            if finding.id != "op-unknown"
            for node in finding.nodes
        }
        where = f"with {ranking.describe(tried[0])}" if len(tried) == 1 else "on any path that was tried"
        blame = f": {count(len(nodes), 'node')} to blame" if nodes else ""
        metric = opening(results[blocked[0]].scores) if len(tried) == 1 else ""
        fails = f"would not work {machine.where}" if machine else "does not work"
        return f"{listed(component or name for component in blocked)} {metric}{fails} {where}{blame}"
    return "; ".join(
        f"{component or name} {opening(one.scores)}{_advice(one.chosen, machine)}"
        for component, one in results.items()
        if one.chosen
    )


def _is_configured(options: Namespace) -> bool:
    """A name from pyproject.toml stands for that model, unless it comes with settings of its own."""
    if options.model is None:
        return True
    project = config.find()
    is_listed = options.model in (project.model_names() if project else ())
    if options.record and not is_listed:
        raise UsageError(f"--record is for the models in {config.FILE}, and none is called '{options.model}'.")
    return is_listed and (options.record or not settings_for_one_model(options))


def run(options: Namespace) -> Report:
    if _is_configured(options):
        from doctor.cli.commands import check_project

        return check_project.run(options)
    folder = os.path.expanduser(options.model)
    original = options.against and spec_of(options.against, options, options.task, options.component)
    part = (None, None) if original else (options.task, options.component)  # they then say what the original is
    spec = None if manifest.is_meant_as_result(folder) else spec_of(options.model, options, *part)
    if original and spec and not isinstance(spec, ModelFile):
        raise UsageError(f"--against judges an .onnx or .xml file, or a result folder, and {options.model} is none.")
    with open_session(options, MODEL_SECONDS) as session:
        filters = filters_of(options).checked(session.catalog)
        machine = machine_of(options, session.catalog)
        if machine and not spec:
            raise UsageError(
                "a result is made for one machine. Run `doctor check` on it there, or `optimize --for` here."
            )
        required, unmet = gates.required(machine or session, options.require, options.native)
        if spec:
            warm(session, spec, filters)
        from doctor.workflows.check import model, stored

        inputs, repair = inputs_of(options), _repair_command(options, spec)
        against = (options.against, original) if original else None
        request = model.CheckRequest(options.model, inputs, filters, criteria_of(options), repair, against, machine)
        if spec:
            results = model.check_model(session, spec, request)
        else:
            results = stored.check_folder(session, folder, request, part[1], options.trust)
    report = report_on(session, "check", results)
    if not any(one.findings for one in results.values()) and all(one.status is Status.SKIPPED for one in report.paths):
        why = f": {report.paths[0].id} is out, as {report.paths[0].reason}." if report.paths else "."
        raise UsageError(f"no path fits {options.model} and these filters{why}")
    asked = filters._replace(backends=filters.backends_asked())
    failure = unmet or (gates.absent_there(asked, machine) if machine else gates.absent(asked, session.environment))
    name = options.model if isinstance(spec, HubModel) else os.path.basename(options.model.rstrip("/\\"))
    report.ok, report.verdict = report.ok and not failure, failure or _verdict(name, results, machine)
    report.cells = list({outcome.cell: outcome for outcome in (*required, *report.cells)}.values())
    report.details.update(model=options.model, against=options.against, native=options.native)
    return report.about(machine) if machine else report
