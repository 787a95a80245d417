"""What makes a run fail: a required cell that does not work, or an absent backend or device that was asked for."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from doctor.wording import count, gist, some
from matrix.environment import Environment
from matrix.selection import Filters, Selection
from matrix.session import Session
from probes.api.outcome import Cell, Outcome, id_matches
from probes.backends import BACKENDS


def absent(filters: Filters, environment: Environment) -> str:
    """A sentence on what was asked for and is not here, or nothing."""
    backends = environment.backends
    for pattern in filters.backends:
        problems = {name: info.problem for name, info in backends.items() if fnmatchcase(name, pattern)}
        if problems and all(problems.values()):
            name = next(iter(problems))
            return f"{BACKENDS[name].title} was asked for and is unavailable: {gist(problems[name])}"
    usable = {device.name for info in backends.values() for device in info.devices if not device.problem}
    for pattern in filters.devices:
        if not any(fnmatchcase(device, pattern) for device in usable):
            return f"The device {pattern} was asked for and is not available here"
    return ""


def unmatched(selection: Selection, cells: Sequence[Cell]) -> str:
    """A sentence on a requirement that no cell here can meet, or nothing."""
    unmet = [glob for glob in selection.required if not any(id_matches(cell.id, glob) for cell in cells)]
    return f"{unmet[0]} is required, and no such cell is here" if unmet else ""


def failure(selection: Selection, environment: Environment, outcomes: Sequence[Outcome], native: bool) -> str:
    """A sentence on why the run fails, or nothing."""
    required = [outcome for outcome in outcomes if selection.is_required(outcome.cell)]
    if failed := [outcome for outcome in required if not outcome.works(native)]:
        names = some((f"{outcome.cell.id} is {outcome.status}" for outcome in failed), 2)
        return f"{count(len(failed), 'required cell')} of {len(required)} failed: {names}"
    return unmatched(selection, [outcome.cell for outcome in required]) or absent(selection.filters, environment)


def required(session: Session, globs: Sequence[str], native: bool) -> tuple[list[Outcome], str]:
    """Runs the cells that these globs name. Gives them, and why they fail the run."""
    if not globs:
        return [], ""
    selection = Selection(session.catalog, Filters(), required=globs)
    possible = (cell for name in selection.backends for cell in selection.cells(name, BACKENDS[name].devices))
    asked = dict.fromkeys(cell.backend for cell in possible if selection.is_required(cell))
    outcomes = session.outcomes(
        [cell for name in asked for cell in session.cells_of(selection, name) if selection.is_required(cell)]
    )
    return outcomes, failure(selection, session.environment, outcomes, native)
