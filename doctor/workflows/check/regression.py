"""Hold one checked model against what is required of it and against its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from doctor.evaluation import drift, ranking
from doctor.evaluation.baseline import Part, RelativeTime
from doctor.evaluation.criteria import gate_of
from doctor.evaluation.results import ModelResult
from doctor.report import Finding, Path, Severity
from doctor.wording import count, gist, listed
from doctor.workflows.check.configured import ConfiguredModel
from matrix.session import Session
from probes.api.errors import BackendError
from probes.api.outcome import Status
from probes.api.trials import PERFECT

#: A path that seems too slow is timed up to so many times, and its best counts.
_TIMINGS = 3


@dataclass
class RegressionCheck:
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
        self._paths = {path.target_id: path for path in self.result.paths}
        self._working = [name for name, path in self._paths.items() if ranking.usable(path, self.model.native)]
        self._recorded = [name for name in (self.before.paths if self.before else ()) if self.model.asks_for(name)]
        self._required = list(dict.fromkeys(self._required_paths()))
        self._samples = self.result.runs.samples() if self.result.runs else []

    def _is_excused(self, name: str) -> bool:
        """This machine lacks its backend or device, or the plan left it out. One that is there and broken is not."""
        backend, device, _ = name.split("/")
        if not self.session.stack.has(backend):
            return True
        was_run = self.result.runs and name in self.result.runs.evaluations
        if name in self._paths and self._paths[name].status is Status.SKIPPED and not was_run:
            return True
        info = self.session.backend(backend)
        return not (info.problem or info.device(device))

    def _required_paths(self) -> list[str]:
        """A glob that matches no path that could be tried stands for itself, and so fails."""
        recorded = [name for name in self._recorded if not self._is_excused(name)]
        if not self.model.require:
            return recorded if self.before else self._working
        tried = [name for name, path in self._paths.items() if path.status is not Status.UNVERIFIED]
        tried = [*recorded, *(name for name in tried if not self._is_excused(name))]
        matched = ([name for name in tried if fnmatchcase(name, glob)] or [glob] for glob in self.model.require)
        return [name for names in matched for name in names]

    def _fail(self, kind: str, title: str, cause: str, fix: str = "", evidence: Sequence[str] = ()) -> None:
        """With no ``fix``, it is to record the baseline again."""
        fix, command = (fix, "") if fix else ("If that is meant, record it:", self.model.record_command)
        self.findings.append(Finding(kind, Severity.ERROR, title, cause, fix, command, evidence=evidence))

    def _why_not(self, name: str) -> str:
        path = next((path for own, path in self._paths.items() if fnmatchcase(own, name)), None)
        if path:
            return f"{name} is {path.status}: {path.reason or 'see below'}"
        own_dtype = self.result.runs and self.result.runs.evaluator.model.dtype
        return f"{name} could not be tried" + (f": the model is in {own_dtype}" if own_dtype else "")

    def _check_paths(self) -> None:
        if failed := [name for name in self._required if name not in self._working]:
            title, cause = f"It does not work on {listed(failed)}", "\n".join(map(self._why_not, failed))
            fix = "Mend it, or take it out of `require`." if self.model.require else ""
            fix = fix if self._working or self.model.require else "Mend it. The other findings say why it fails."
            self._fail("required-path-fails", title, cause, fix, failed)
        elif not self._working:
            self._fail("required-path-fails", "No path works", "None that was tried is right.", "Mend the model.")
        elif not self._samples:
            cause = "Nothing here computes them to hold against a baseline."
            self._fail("nothing-compared", "The model gave no outputs", cause, "Install the model's own runtime.")

    def _check_outputs(self, before: Part) -> None:
        if not (self.result.runs and self._samples):
            return
        if drift.has_other_inputs(before.calls, self._samples):
            raise self.model.baseline_error("is stale: it was recorded on other inputs")
        evaluator, gate = self.result.runs.evaluator, gate_of(self.model.fidelity)
        self.drift_db, miss = drift.measure(evaluator, before.calls, self._samples, gate, self.model.allows_drift)
        if miss:
            cause = f"On the same {count(len(self._samples), 'call')}, {miss}."
            cause += " The model draws random numbers." if evaluator.model.is_random else ""
            self._fail("outputs-drift", "The outputs are not the baseline's", cause)

    def _check_time(self, name: str, recorded: RelativeTime) -> None:
        assert self.result.runs
        for _ in range(_TIMINGS):
            try:
                now = self.result.runs.relative_time(name, recorded.workload)
            except BackendError as error:
                cause = f"The baseline has a time for it. Now: {gist(error.message)}"
                self._fail("not-timed", f"{name} could not be timed", cause, evidence=[name])
                return
            self.times[name] = now = min(now, self.times.get(name) or now)
            self.slowdowns[name] = slowdown = round(now.ratio / recorded.ratio, 2)
            if slowdown <= self.model.max_slowdown:
                return
        title = f"{name} takes {slowdown:.1f}x the baseline's time"
        cause = f"The limit is {self.model.max_slowdown:g}x. Each time is over that of a fixed workload in its own run."
        self._fail("model-slower", title, cause, evidence=[name])

    def run(self) -> None:
        """Raises ``UsageError`` if the baseline is stale."""
        self._check_paths()
        if not self.before:
            return
        self._check_outputs(self.before)
        for name in (name for name in self._required if name in self._working):
            if name not in self.before.paths and name in self.model.require:
                raise self.model.baseline_error(f"is stale: it was recorded without {name}")
            if time := self.before.paths.get(name):
                self._check_time(name, time)

    def record(self) -> Part:
        assert self.result.runs
        for name in self._working:
            try:
                self.times[name] = self.result.runs.relative_time(name)
            except BackendError:
                self.times[name] = None
        return Part(drift.recorded(self._samples), self.times)

    def summary(self) -> str:
        if self.findings:
            return "; ".join(f"{one.title[0].lower()}{one.title[1:]}" for one in self.findings)
        parts = [f"works on {count(len(self._working), 'path')}"]
        if self.drift_db is not None:
            closeness = "" if self.drift_db >= PERFECT else f" at {self.drift_db:.0f} dB"
            if self.result.runs and self.result.runs.evaluator.model.is_random:
                closeness = " as far as its randomness shows"
            parts.append(f"gives the baseline's outputs{closeness}")
        if self.slowdowns:
            parts.append(f"takes {max(self.slowdowns.values()):.2f}x its time")
        untried = [name for name in self._recorded if name not in self._working]
        untimed = [name for name, time in self.times.items() if not time]
        others = {"not tried here": untried, "not timed": untimed}
        return "; ".join([listed(parts), *(f"{what}: {listed(names)}" for what, names in others.items() if names)])

    def _row(self, path: Path, component: str) -> Path:
        time = self.times.get(path.target_id)
        figures = {
            "required": any(fnmatchcase(path.target_id, name) for name in self._required),
            "relative_time": time and time._asdict(),
            "slowdown": self.slowdowns.get(path.target_id),
        }
        if path.target_id in self._working and any(one.id == "outputs-drift" for one in self.findings):
            path = path._replace(reason="runs the model as it is now")
        return path._replace(component=component, code="", measured={**(path.measured or {}), **figures})

    def as_result(self, component: str, versions_changed: str) -> ModelResult:
        """``check``'s own findings stay only to explain a path that fails."""
        paths = [self._row(path, component) for path in self.result.paths]
        own = [one._replace(cause=f"{one.cause}\n{versions_changed}".strip()) for one in self.findings]
        has_failed_path = any(one.id == "required-path-fails" for one in self.findings)
        return ModelResult("", paths, None, [*own, *(self.result.findings if has_failed_path else ())])
