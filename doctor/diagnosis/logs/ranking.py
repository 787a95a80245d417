"""From all that a log showed to findings: each problem once, and a cause before what follows from it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from doctor.diagnosis import releases
from doctor.diagnosis.logs.clues import Clue
from doctor.diagnosis.logs.kind import TEXT_FIELDS, Depth, Kind, Named, step_of
from doctor.diagnosis.logs.sightings import Problem, Sighting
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
    #: If not, the log shows only a step, or a line that resembles a known one.
    is_known: bool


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
    fitting = (case.texts for case in kind.cases if any(map(case.conditions.match, problem.sightings)))
    texts = {**kind.texts, **refined, **next(fitting, {})}
    title, cause, fix, command, guess = (problem.fill(texts.get(part, "")) for part in TEXT_FIELDS)
    finding = Finding(kind.id, Severity.ERROR, title, cause, fix, command, problem.all("node"), guess=guess)
    if not problem.sightings[0].is_exact:
        return finding._replace(cause="The line resembles a known message.", guess=f"{cause} {guess}".strip())
    if kind.rules.runtime:
        return releases.added(finding, kind.rules.runtime(problem), releases.ONNX_RUNTIME, problem.clues)
    return finding


def _with_traceback(finding: Finding, kind: Kind, problem: Problem, kinds: Sequence[Kind]) -> Finding:
    """With what the traceback adds: the user's own lines, and the step that failed."""
    frames = next((one.frames for one in problem.sightings if one.frames), ())
    own = users_frames(frames, [part for step in kinds if not step.on_import for part in step.step_frames])
    where = [SourceLine(without_any_home(frame.path), frame.line) for frame in own[:_MOST_PLACES]]
    if kind.depth == Depth.STEP:
        innermost = f" Its traceback ends in {frames[-1].name.strip('/:')}." if frames and frames[-1] not in own else ""
        return finding._replace(cause=f"This error is not a known one.{innermost}", where=where)
    step = step_of(frames, kinds) if kind.depth == Depth.FAULT else None
    cause = f"{step.texts['title']}. {finding.cause}" if step else finding.cause
    return finding._replace(cause=cause.strip(), where=where)


def _diagnosis(family: Sequence[tuple[Kind, Problem]], kinds: Sequence[Kind]) -> Diagnosis:
    """The first is the cause. Those that follow from it lend it their lines and their cells."""
    first, its_problem = family[0]
    finding, *effects = (_finding(*member) for member in family)
    finding = _with_traceback(finding, first, its_problem, kinds)
    lines = {one.line: one.text for _, problem in family for one in problem.sightings[:_MOST_LINES]}
    seen = [(kind.rules.cells, one) for kind, problem in family for one in problem.sightings]
    named = [cell for cells, one in seen if cells for cell in cells(one)]
    told = [f"So: {effect.title}." for effect in effects if first.depth == Depth.INSTALL]
    finding = finding._replace(cause=" ".join([finding.cause, *told]), log=sorted(lines.items()))
    return Diagnosis(finding, named, first.depth != Depth.STEP and its_problem.sightings[0].is_exact)


def _with_effects(kind: Kind, present: Mapping[str, Kind]) -> list[str]:
    effects = (
        name for effect in kind.explains if effect in present for name in _with_effects(present[effect], present)
    )
    return list(dict.fromkeys((kind.id, *effects)))


def _adds_nothing(step: Problem, causes: Sequence[tuple[Kind, Problem]]) -> bool:
    """Libraries wrap an error in their own. A cause outside every traceback may be a mere warning."""
    if step.sightings[0].frames:
        return any(one.frames for _, problem in causes for one in problem.sightings)
    return any(kind.depth < Depth.SYMPTOM for kind, _ in causes)


def weigh(kinds: Sequence[Kind], found: Mapping[str, Sequence[Sighting]], clues: Mapping[str, Clue]) -> list[Diagnosis]:
    problems = _seen(kinds, found, clues)
    present = {kind.id: kind for kind in kinds if kind.id in problems}
    explained = {name for kind in present.values() for name in kind.explains}
    roots = [kind for kind in present.values() if kind.id not in explained]
    roots.sort(key=lambda kind: (kind.depth, problems[kind.id].sightings[0].line))
    causes = [kind for kind in roots if kind.depth < Depth.STEP]
    known = [(kind, problems[kind.id]) for kind in causes]
    steps = [kind for kind in roots[len(causes) :] if not _adds_nothing(problems[kind.id], known)]
    return [
        _diagnosis([(present[name], problems[name]) for name in _with_effects(kind, present)], kinds)
        for kind in causes + steps[:1]
    ]


def with_releases(finding: Finding, cells: Sequence[Cell], clues: Mapping[str, Clue]) -> Finding:
    """Add what the atlas knows, for the version that the log names."""
    if not cells:
        return finding
    backend = cells[0].backend
    names = [name for name in BACKENDS[backend].distributions if name in clues]
    advice = releases.advise([cell for cell in cells if not cell.variant], clues[names[0]].value if names else "")
    return releases.added(finding, advice, backend, names)
