"""What a command found for a model, and the report on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from doctor.diagnosis import diagnose
from doctor.evaluation import scores
from doctor.evaluation.drift import ModelRuns
from doctor.models.model import Model
from doctor.report import Finding, Path, Report, Severity
from matrix.session import Session
from probes.api.models import HubModel
from probes.api.outcome import Outcome
from probes.api.tasks import Score


class ModelResult(NamedTuple):
    """What a command found for one model, or for one component of a pipeline."""

    #: It follows the model's name: "runs 2.1x as fast with ...".
    verdict: str
    paths: Sequence[Path] = ()
    chosen: Path | None = None
    findings: Sequence[Finding] = ()
    cells: Sequence[Outcome] = ()
    notes: Sequence[str] = ()
    #: What was changed in the model or its converter, with the nodes that it was done to.
    changes: Mapping[str, Sequence[str]] = {}
    #: A dry run found something to build.
    planned: bool = False
    #: For a hub model: what it was loaded for, and which part of it.
    task: str = ""
    component: str = ""
    #: Of the chosen path, or of the only one.
    scores: Sequence[Score] = ()
    #: For a result that was written: the imports and the lines of Python that use it, once it is loaded as ``model``.
    usage: tuple[str, str] = ("", "")
    #: From ``check``, if the model could be opened.
    runs: ModelRuns | None = None

    def with_scores(self, found: Sequence[Score], unit: str) -> ModelResult:
        """They open the verdict, and stand in full after the note on what it was tried on."""
        in_full = scores.in_full(found, "row" if unit == "call" else unit)
        return self._replace(scores=found, notes=[*self.notes[:1], *in_full, *self.notes[1:]])

    def about(self, model: Model) -> ModelResult:
        """A hub model's name alone does not say what was verified."""
        architecture, task = model.behaviour.architecture, model.behaviour.task
        if not (architecture and isinstance(model.spec, HubModel)):
            return self
        part = model.spec.component
        commit = f" Its commit is {model.commit[:10]}." if model.commit else ""
        note = f"Loaded {f'its {part} ' if part else ''}as {architecture}{f', for {task}' if task else ''}.{commit}"
        return self._replace(notes=[*self.notes, note], task=task, component=part)


def report_on(session: Session, command: str, results: Mapping[str, ModelResult]) -> Report:
    """It is ok if every component has a path. What holds for only one of them begins with its name."""
    findings, notes = [], []
    for name, result in results.items():
        prefix = f"{name}: " if name else ""
        findings += [finding._replace(title=prefix + finding.title) for finding in result.findings]
        common = [note for note in result.notes if all(note in other.notes for other in results.values())]
        notes += [note if note in common else prefix + note for note in result.notes]
    chosen = [result.chosen for result in results.values()]
    about_stack = diagnose(session.environment, [], session.catalog)
    findings += [finding for finding in about_stack if finding.severity is not Severity.INFO or not any(chosen)]
    cells = {outcome.cell: outcome for result in results.values() for outcome in result.cells}
    paths = [path for result in results.values() for path in result.paths]
    report = Report(command, all(chosen), "", session.environment, findings, list(cells.values()), paths)
    report.chosen = chosen[0] if report.ok else None
    components = {name: result.chosen.to_json() for name, result in results.items() if name and result.chosen}
    report.details = {"notes": list(dict.fromkeys(notes)), "components": components}
    if (whole := results.get("")) and (whole.task or whole.component):
        report.details.update(task=whole.task or None, component=whole.component or None)
    return report
