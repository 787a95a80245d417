"""From all that a log showed to findings: each problem once, and a cause before what follows from it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from doctor.diagnosis import releases
from doctor.diagnosis.logs.clues import Clue
from doctor.diagnosis.logs.kind import INSTALL, Kind, Named, Problem, Sighting
from doctor.report import Finding, Severity
from probes.api.outcome import Cell
from probes.backends import BACKENDS

_MOST_LINES = 4


class Diagnosis(NamedTuple):
    finding: Finding
    named: list[Named]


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
        if inferred := kind.inferred and kind.inferred(clues, ids):
            shown[kind.id] = [*shown.get(kind.id, ()), *(Sighting({}, clue.line, clue.text) for clue in inferred)]
    return {name: Problem(sightings, clues) for name, sightings in shown.items()}


def _finding(kind: Kind, problem: Problem) -> Finding:
    texts = {name: getattr(kind, name) for name in ("title", "cause", "fix", "command", "guess")}
    texts |= kind.refine(problem) if kind.refine else {}
    title, cause, fix, command, guess = map(problem.fill, texts.values())
    finding = Finding(kind.id, Severity.ERROR, title, cause, fix, command, problem.all("node"), guess=guess)
    if kind.runtime:
        return releases.added(finding, kind.runtime(problem), releases.ONNX_RUNTIME, problem.clues)
    return finding


def _diagnosis(family: Sequence[tuple[Kind, Problem]]) -> Diagnosis:
    """The first is the cause. Those that follow from it lend it their lines and their cells."""
    finding, *effects = (_finding(*member) for member in family)
    lines = dict.fromkeys((one.line, one.text) for _, problem in family for one in problem.sightings[:_MOST_LINES])
    named = [cell for kind, problem in family if kind.cells for one in problem.sightings for cell in kind.cells(one)]
    told = [f"So: {effect.title}." for effect in effects if family[0][0].depth == INSTALL]
    cause = " ".join([finding.cause, *told])
    return Diagnosis(finding._replace(cause=cause, log=sorted(dict(lines.keys()).items())), named)


def weigh(kinds: Sequence[Kind], found: Mapping[str, Sequence[Sighting]], clues: Mapping[str, Clue]) -> list[Diagnosis]:
    problems = _seen(kinds, found, clues)
    present = {kind.id: kind for kind in kinds if kind.id in problems}
    explained = {name for kind in present.values() for name in kind.explains}
    causes = [kind for kind in present.values() if kind.id not in explained]
    causes.sort(key=lambda kind: (kind.depth, problems[kind.id].sightings[0].line))
    return [
        _diagnosis([(present[name], problems[name]) for name in (kind.id, *kind.explains) if name in present])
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
