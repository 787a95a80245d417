"""Check one of a project's models, or record its baseline."""

import os
from collections.abc import Mapping

from doctor.evaluation import baseline, manifest
from doctor.evaluation.baseline import Baseline
from doctor.evaluation.criteria import criteria_for
from doctor.evaluation.results import ModelResult, report_on
from doctor.models.spec import BrokenModel, Untrusted, blaming_the_model, resolve, with_example
from doctor.report import Finding, Report, Severity
from doctor.wording import gist
from doctor.workflows.check import stored
from doctor.workflows.check.configured import ConfiguredModel
from doctor.workflows.check.model import CheckRequest, check_model
from doctor.workflows.check.regression import RegressionCheck
from matrix import diff
from matrix.errors import UsageError
from matrix.session import Session


def baseline_of(model: ConfiguredModel) -> Baseline | None:
    """None for a model that names none and has none in the usual place."""
    if not (model.needs_baseline or baseline.exists(model.baseline)):
        return None
    try:
        return baseline.read(model.baseline)
    except ValueError as error:
        raise model.baseline_error(str(error)) from None


def _checked(session: Session, model: ConfiguredModel) -> dict[str, ModelResult]:
    inputs, criteria = model.inputs, criteria_for(model.fidelity, model.logits, model.native, None, None)
    request = CheckRequest(model.model, inputs, model.filters(), criteria)
    if manifest.is_meant_as_result(model.model):
        return stored.check_folder(session, model.model, request, model.component, model.trust)
    with blaming_the_model():
        spec = resolve(model.model, model.trust, inputs.task or None, model.component)
    return check_model(session, with_example(spec, inputs.source, inputs.shapes, inputs.preprocess), request)


def _results(session: Session, model: ConfiguredModel, before: Baseline | None) -> dict[str, ModelResult]:
    """Inputs that do not fit are a mistake in the config, unless they fitted when the baseline was recorded."""
    _ = session.catalog  # a mistake in a package's probes is not the model's
    try:
        return _checked(session, model)
    except UsageError as error:
        why = str(error).replace("--trust", "trust = true")
        if isinstance(error, Untrusted) or not (before or isinstance(error, BrokenModel)):
            raise UsageError(f"{model.name}: {why}") from None
        fix = "Mend the model, or its settings."
        finding = Finding("model-fails", Severity.ERROR, "It cannot be run", gist(why, 600), fix)
        return {name: ModelResult("", findings=[finding]) for name in (before.parts if before else [""])}


def _with_model(report: Report, model: ConfiguredModel, drift_db: float | None = None) -> Report:
    about = {"name": model.name, "model": model.model, "ok": report.ok, "verdict": report.verdict}
    report.details = {"models": [{**about, "drift_db": drift_db}], "native": model.native}
    return report


def _report(
    session: Session, model: ConfiguredModel, checks: Mapping[str, RegressionCheck], changes: diff.Versions, end: str
) -> Report:
    named = {f"{model.name}.{part}" if part else model.name: one for part, one in checks.items()}
    since = f"Since the baseline: {diff.in_words(changes)}." if changes else ""
    report = report_on(session, "check", {name: one.as_result(name, since) for name, one in named.items()})
    report.ok = not any(one.findings for one in checks.values())
    if report.ok:  # what is absent from the stack did not matter
        report.findings = [finding for finding in report.findings if finding.severity is not Severity.INFO]
    report.verdict = "; ".join(f"{name}: {one.summary()}" for name, one in named.items()) + end
    drifts = [one.drift_db for one in checks.values() if one.drift_db is not None]
    return _with_model(report, model, min(drifts, default=None))


def refusal(session: Session, model: ConfiguredModel, error: UsageError) -> Report:
    """For a run that goes on to the next model."""
    verdict = f"{model.name}: {str(error).removeprefix(f'{model.name}: ')}".rstrip(".")
    return _with_model(Report("check", False, verdict, session.environment), model)


def check(session: Session, model: ConfiguredModel, records: bool = False) -> Report:
    """Raises ``UsageError`` for a baseline that is missing or stale. One is recorded only of a model that passes."""
    before = None if records else baseline_of(model)
    results = _results(session, model, before)
    if before and before.parts.keys() != results.keys():
        raise model.baseline_error("is stale: it was recorded for other components")
    checks = {
        name: RegressionCheck(session, model, one, before and before.parts[name]) for name, one in results.items()
    }
    for one in checks.values():
        one.run()
    versions, end = diff.versions_of(session.environment.to_json()), ""
    if records and any(one.findings for one in checks.values()):
        end = "; nothing was recorded"
    elif records:
        baseline.write(model.baseline, Baseline({name: one.record() for name, one in checks.items()}, versions))
        end = f"; recorded in {model.baseline}{os.sep}"
    elif not before:
        end = "; its outputs and time have no baseline, which --record writes"
    return _report(session, model, checks, diff.changed_versions(before.versions, versions) if before else {}, end)
