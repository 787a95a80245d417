"""From all that a log showed to findings: each problem once, and a cause before what follows from it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from doctor.diagnosis import releases
from doctor.diagnosis.logs.clues import Clue
from doctor.diagnosis.logs.kind import ADVICE, Depth, Kind, Named, Problem, Sighting, step_of
from doctor.diagnosis.logs.tracebacks import users_frames
from doctor.privacy import without_any_home
from doctor.report import Finding, Severity
from probes.api.faults import SourceLine
from probes.api.outcome import Cell
from probes.backends import BACKENDS

_MOST_LINES = 4
_MOST_PLACES = 3


class Diagnosis(NamedTuple):
    finding: Finding
    named: list[Named]
    #: Only the step is known.
    is_guess: bool


def _distinct(sightings: Sequence[Sighting]) -> list[Sighting]:
    """A short wording also finds the message that a longer one read more from."""
    fuller = [one for one in sightings if not any(one.values.items() < other.values.items() for other in sightings)]
    return sorted(fuller, key=lambda sighting: sighting.line)


def _seen(
    kinds: Sequence[Kind], found: Mapping[str, Sequence[Sighting]], clues: Mapping[str, Clue]
) -> dict[str, Problem]:
    raised = {name: [one for one in sightings if not one.is_source] for name, sightings in found.items()}
    shown = {name: _distinct(some) for name, some in (raised if any(raised.values()) else found).items() if some}
    ids = list(shown)
    for kind in kinds:
        if inferred := kind.rules.inferred and kind.rules.inferred(clues, ids):
            shown[kind.id] = [*shown.get(kind.id, ()), *(Sighting({}, clue.line, clue.text) for clue in inferred)]
    return {name: Problem(sightings, clues) for name, sightings in shown.items()}


def _finding(kind: Kind, problem: Problem) -> Finding:
    refined = kind.rules.refine(problem) if kind.rules.refine else {}
    fitting = (case.advice for case in kind.cases if any(map(case.conditions.hold, problem.sightings)))
    texts = {**kind.advice, **refined, **next(fitting, {})}
    title, cause, fix, command, guess = (problem.fill(texts.get(part, "")) for part in ADVICE)
    finding = Finding(kind.id, Severity.ERROR, title, cause, fix, command, problem.all("node"), guess=guess)
    if not problem.sightings[0].is_exact:
        return finding._replace(cause="The line resembles a known message.", guess=f"{cause} {guess}".strip())
    if kind.rules.runtime:
        return releases.added(finding, kind.rules.runtime(problem), releases.ONNX_RUNTIME, problem.clues)
    return finding


def _placed(finding: Finding, kind: Kind, problem: Problem, kinds: Sequence[Kind]) -> Finding:
    """With what the traceback adds: the user's own lines, and the step that failed."""
    frames = next((one.frames for one in problem.sightings if one.frames), ())
    own = users_frames(frames, [part for step in kinds for part in step.passes])
    where = [SourceLine(without_any_home(frame.path), frame.line) for frame in own[:_MOST_PLACES]]
    if kind.depth == Depth.STEP:
        innermost = f" Its traceback ends in {frames[-1].name.strip('/:')}." if frames and frames[-1] not in own else ""
        return finding._replace(cause=f"The log has no message that optdoctor knows.{innermost}", where=where)
    step = step_of(frames, kinds) if kind.depth == Depth.FAULT else None
    cause = f"{step.advice['title']}. {finding.cause}" if step else finding.cause
    return finding._replace(cause=cause.strip(), where=where)


def _diagnosis(family: Sequence[tuple[Kind, Problem]], kinds: Sequence[Kind]) -> Diagnosis:
    """The first is the cause. Those that follow from it lend it their lines and their cells."""
    finding, *effects = (_finding(*member) for member in family)
    finding = _placed(finding, *family[0], kinds)
    lines = dict.fromkeys((one.line, one.text) for _, problem in family for one in problem.sightings[:_MOST_LINES])
    named = [
        cell
        for kind, problem in family
        if kind.rules.cells
        for one in problem.sightings
        for cell in kind.rules.cells(one)
    ]
    told = [f"So: {effect.title}." for effect in effects if family[0][0].depth == Depth.INSTALL]
    cause = " ".join([finding.cause, *told])
    return Diagnosis(
        finding._replace(cause=cause, log=sorted(dict(lines.keys()).items())), named, family[0][0].depth == Depth.STEP
    )


def weigh(kinds: Sequence[Kind], found: Mapping[str, Sequence[Sighting]], clues: Mapping[str, Clue]) -> list[Diagnosis]:
    problems = _seen(kinds, found, clues)
    present = {kind.id: kind for kind in kinds if kind.id in problems}
    explained = {name for kind in present.values() for name in kind.explains}
    causes = [kind for kind in present.values() if kind.id not in explained]
    causes.sort(key=lambda kind: (kind.depth, problems[kind.id].sightings[0].line))
    # Libraries wrap an error in their own, and warn before they fail, so a step beside a cause only repeats it.
    known = [kind for kind in causes if kind.depth < Depth.SYMPTOM]
    steps = [kind for kind in causes if kind.depth == Depth.STEP]
    causes = [kind for kind in causes if kind.depth < Depth.STEP] + ([] if known else steps[:1])
    return [
        _diagnosis([(present[name], problems[name]) for name in (kind.id, *kind.explains) if name in present], kinds)
        for kind in causes
    ]


def with_releases(finding: Finding, cells: Sequence[Cell], clues: Mapping[str, Clue]) -> Finding:
    """Add what the atlas knows, for the version that the log names."""
    if not cells:
        return finding
    backend = cells[0].backend
    names = [name for name in BACKENDS[backend].distributions if name in clues]
    advice = releases.advise([cell for cell in cells if not cell.variant], clues[names[0]].value if names else "")
    return releases.added(finding, advice, backend, names)
