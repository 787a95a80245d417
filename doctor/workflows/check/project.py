"""Check one of a project's models against what is required of it and against its baseline, or record that."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from doctor.evaluation import baseline, drift, manifest, ranking
from doctor.evaluation.baseline import Baseline, Part, RelativeTime
from doctor.evaluation.criteria import criteria_for, gate_of
from doctor.evaluation.results import ModelResult, report_on
from doctor.models.spec import resolve, with_example
from doctor.report import Finding, Path, Report, Severity
from doctor.wording import count, gist, listed
from doctor.workflows.check import stored
from doctor.workflows.check.configured import ConfiguredModel, plain_id
from doctor.workflows.check.model import CheckRequest, check_model
from matrix import diff
from matrix.errors import UsageError
from matrix.session import Session
from probes.api.outcome import Status
from probes.api.trials import PERFECT

_NOT_TRIED = (Status.SKIPPED, Status.UNAVAILABLE, Status.UNVERIFIED)
#: A path that seems too slow is timed up to so many times, and its best counts.
_TIMINGS = 3


def _record_command(model: ConfiguredModel) -> str:
    return f"doctor check {model.name} --record"


def _stale(model: ConfiguredModel, why: str) -> UsageError:
    return UsageError(f"the baseline {model.baseline} {why}. To record it, type: {_record_command(model)}")


def baseline_of(model: ConfiguredModel) -> Baseline | None:
    """None for a model that names none and has none in the usual place."""
    if not (model.needs_baseline or baseline.exists(model.baseline)):
        return None
    try:
        return baseline.read(model.baseline)
    except ValueError as error:
        raise _stale(model, str(error)) from None


def _results(session: Session, model: ConfiguredModel) -> dict[str, ModelResult]:
    inputs, criteria = model.inputs, criteria_for(model.fidelity, model.logits, model.native, None, None)
    request = CheckRequest(model.model, inputs, model.filters(), criteria)
    if manifest.is_meant_as_result(model.model):
        return stored.check_folder(session, model.model, request, model.component, model.trust)
    spec = resolve(model.model, model.trust, inputs.task or None, model.component)
    return check_model(session, with_example(spec, inputs.source, inputs.shapes, inputs.preprocess), request)


@dataclass
class _Judge:
    """For a model, or for one network of a pipeline. ``before`` is None if there is nothing to hold it against."""

    session: Session
    model: ConfiguredModel
    result: ModelResult
    before: Part | None
    findings: list[Finding] = field(default_factory=list)
    times: dict[str, RelativeTime | None] = field(default_factory=dict)
    slowdowns: dict[str, float] = field(default_factory=dict)
    drift_db: float | None = None

    def __post_init__(self) -> None:
        self._paths = {plain_id(path): path for path in self.result.paths}
        self._working = [name for name, path in self._paths.items() if ranking.usable(path, self.model.native)]
        self.required = list(dict.fromkeys(self._required()))
        self._samples = self.result.tried.samples() if self.result.tried else []

    def _is_absent(self, name: str) -> bool:
        """This machine has no such backend or device, as against one that is installed and broken."""
        backend, device, _ = name.split("/")
        if not self.session.stack.has(backend):
            return True
        info = self.session.backend(backend)
        return not (info.problem or info.device(device))

    def _required(self) -> list[str]:
        """A glob asks for every path that was tried, and for one at least. With none, the baseline's are asked for."""
        if not self.model.require:
            recorded = self.before.paths if self.before else self._working
            skipped = [name for name, path in self._paths.items() if path.status is Status.SKIPPED]
            return [name for name in recorded if name not in skipped and not self._is_absent(name)]
        tried = [name for name, path in self._paths.items() if path.status not in _NOT_TRIED]
        broken = [name for name, path in self._paths.items() if path.status is Status.UNAVAILABLE]
        tried += [name for name in broken if not self._is_absent(name)]
        found = ([name for name in tried if fnmatchcase(name, glob)] or [glob] for glob in self.model.require)
        return [name for names in found for name in names]

    def _fail(self, kind: str, title: str, cause: str, fix: str, evidence: Sequence[str] = ()) -> None:
        command = _record_command(self.model) if fix.endswith(":") else ""
        self.findings.append(Finding(kind, Severity.ERROR, title, cause, fix, command, evidence=evidence))

    def _why_not(self, name: str) -> str:
        path = next((path for own, path in self._paths.items() if fnmatchcase(own, name)), None)
        return f"{name} is {path.status}: {path.reason or 'see below'}" if path else f"{name} could not be tried"

    def on_paths(self) -> None:
        if failed := [name for name in self.required if name not in self._working]:
            title = f"It does not work on {listed(failed)}"
            fix = "Mend it, or take it out of `require`." if self.model.require else "If it may go, record that:"
            self._fail("required-path-fails", title, "\n".join(map(self._why_not, failed)), fix, failed)
        elif not self._working:
            self._fail("required-path-fails", "No path works", "None that was tried is right.", "Mend the model.")
        elif not self._samples:
            cause = "Nothing here computes them to hold against a baseline."
            self._fail("nothing-compared", "The model gave no outputs", cause, "Install the model's own runtime.")

    def on_outputs(self) -> None:
        if not (self.before and self.result.tried and self._samples):
            return
        if drift.has_other_inputs(self.before.calls, self._samples):
            raise _stale(self.model, "is stale: it was recorded on other inputs")
        gate = None if self.model.fidelity is None else gate_of(self.model.fidelity)
        self.drift_db, miss = drift.measure(self.result.tried.evaluator, self.before.calls, self._samples, gate)
        if miss:
            cause = f"On the same {count(len(self._samples), 'call')}, {miss}."
            self._fail("outputs-drift", "The outputs are not the baseline's", cause, "If that is meant, record them:")

    def _hold_time(self, name: str, recorded: RelativeTime) -> None:
        assert self.result.tried
        for _ in range(_TIMINGS):
            if not (now := self.result.tried.relative_time(name, recorded.workload)):
                return
            self.times[name] = now = min(now, self.times.get(name) or now)
            self.slowdowns[name] = slowdown = round(now.ratio / recorded.ratio, 2)
            if slowdown <= self.model.max_slowdown:
                return
        title = f"{name} takes {slowdown:.1f}x the baseline's time"
        cause = f"The limit is {self.model.max_slowdown:g}x. Each time is over that of a fixed workload in its own run."
        self._fail("model-slower", title, cause, "If that is meant, record it:", [name])

    def on_time(self) -> None:
        recorded = self.before.paths if self.before else {}
        for name in (name for name in self.required if name in self._working and self.before):
            if name not in recorded and name in self.model.require:
                raise _stale(self.model, f"is stale: it was recorded without {name}")
            if time := recorded.get(name):
                self._hold_time(name, time)

    def recorded(self) -> Part:
        assert self.result.tried
        self.times = {name: self.result.tried.relative_time(name) for name in self._working}
        return Part(drift.recorded(self._samples), self.times)

    def summary(self) -> str:
        if self.findings:
            return "; ".join(f"{one.title[0].lower()}{one.title[1:]}" for one in self.findings)
        parts = [f"works on {count(len(self._working), 'path')}"]
        if self.drift_db is not None:
            parts.append(
                "gives the baseline's outputs" + ("" if self.drift_db >= PERFECT else f" at {self.drift_db:.0f} dB")
            )
        if self.slowdowns:
            parts.append(f"takes {max(self.slowdowns.values()):.2f}x its time")
        return listed(parts)

    def _row(self, path: Path, component: str) -> Path:
        name = plain_id(path)
        time = self.times.get(name)
        is_required = any(fnmatchcase(name, one) for one in self.required)
        figures = {
            "required": is_required,
            "relative_time": time and time._asdict(),
            "slowdown": self.slowdowns.get(name),
        }
        return path._replace(component=component, code="", measured={**(path.measured or {}), **figures})

    def judged(self, component: str, since: str) -> ModelResult:
        """``since`` says which versions have changed. ``check``'s own findings stay only to explain a failure."""
        paths = [self._row(path, component) for path in self.result.paths]
        own = [one._replace(cause=f"{one.cause}\n{since}".strip()) for one in self.findings]
        has_failed_path = any(one.id == "required-path-fails" for one in self.findings)
        return ModelResult("", paths, None, [*own, *(self.result.findings if has_failed_path else ())])


def _since(before: Baseline | None, versions: Mapping[str, str]) -> str:
    changes = diff.changed_versions(before.versions, versions) if before else {}
    return f"Since the baseline: {diff.in_words(changes)}." if changes else ""


def _judges(session: Session, model: ConfiguredModel, before: Baseline | None) -> dict[str, _Judge]:
    try:
        results = _results(session, model)
    except UsageError as error:  # its files are all there, so it is the model that is broken
        if "--trust" in str(error):
            raise UsageError(f"{model.name}: {error}".replace("--trust", "trust = true")) from None
        finding = Finding("model-fails", Severity.ERROR, "It cannot be run", gist(str(error), 600), "Mend the model.")
        results = {name: ModelResult("", findings=[finding]) for name in (before.parts if before else [""])}
    if before and before.parts.keys() != results.keys():
        raise _stale(model, "is stale: it was recorded for other components")
    return {name: _Judge(session, model, result, before and before.parts[name]) for name, result in results.items()}


def _with_model(report: Report, model: ConfiguredModel, drift_db: float | None = None) -> Report:
    about = {"name": model.name, "model": model.model, "ok": report.ok, "verdict": report.verdict}
    report.details = {"models": [{**about, "drift_db": drift_db}], "native": model.native}
    return report


def _report(session: Session, model: ConfiguredModel, judges: Mapping[str, _Judge], since: str, told: str) -> Report:
    named = {f"{model.name}.{part}" if part else model.name: judge for part, judge in judges.items()}
    report = report_on(session, "check", {name: judge.judged(name, since) for name, judge in named.items()})
    report.ok = not any(judge.findings for judge in judges.values())
    if report.ok:  # what is absent from the stack did not matter
        report.findings = [finding for finding in report.findings if finding.severity is not Severity.INFO]
    report.verdict = "; ".join(f"{name}: {judge.summary()}" for name, judge in named.items()) + told
    drifts = [judge.drift_db for judge in judges.values() if judge.drift_db is not None]
    return _with_model(report, model, min(drifts, default=None))


def refusal(session: Session, model: ConfiguredModel, why: str) -> Report:
    """For a run that goes on after a ``UsageError``."""
    return _with_model(Report("check", False, f"{model.name}: {why}", session.environment), model)


def check(session: Session, model: ConfiguredModel, records: bool = False) -> Report:
    """Raises ``UsageError`` for a baseline that is missing or stale. One is recorded only of a model that passes."""
    before = None if records else baseline_of(model)
    judges = _judges(session, model, before)
    for judge in judges.values():
        judge.on_paths()
        judge.on_outputs()
        judge.on_time()
    versions, told = diff.versions_of(session.environment.to_json()), ""
    if records and any(judge.findings for judge in judges.values()):
        told = "; nothing was recorded"
    elif records:
        baseline.write(model.baseline, Baseline({name: judge.recorded() for name, judge in judges.items()}, versions))
        told = f"; recorded in {model.baseline}{os.sep}"
    elif not before:
        told = "; its outputs and time have no baseline, which --record writes"
    return _report(session, model, judges, _since(before, versions), told)
