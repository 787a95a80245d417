"""What makes a run fail: a required cell that does not work, or an absent backend or device that was asked for."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from doctor.wording import count, gist, some
from matrix.cell_source import CellSource
from matrix.environment import Environment
from matrix.selection import Filters, Selection
from probes.api.outcome import Basis, Cell, Outcome, Status, id_matches
from probes.backends import BACKENDS


def absent(filters: Filters, environment: Environment, where: str = "here") -> str:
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
            return f"The device {pattern} was asked for and is not available {where}"
    return ""


def absent_there(filters: Filters, machine: CellSource) -> str:
    """For a model. The quantizing is done here, so another machine needs only the runtimes."""
    runtimes = [BACKENDS[name].runtime for name in filters.backends_asked()]
    return absent(filters._replace(backends=runtimes), machine.environment, machine.where)


def unmatched(selection: Selection, cells: Sequence[Cell]) -> str:
    """A sentence on a requirement that no cell here can meet, or nothing."""
    unmet = [glob for glob in selection.required if not any(id_matches(cell.id, glob) for cell in cells)]
    return f"{unmet[0]} is required, and no such cell is here" if unmet else ""


def failure(
    selection: Selection, environment: Environment, outcomes: Sequence[Outcome], native: bool, where: str = "here"
) -> str:
    """A sentence on why the run fails, or nothing. Of a Core ML target, no more can be asked than that it converts."""
    required = [outcome for outcome in outcomes if selection.is_required(outcome.cell)]
    converts = [one for one in required if one.status is Status.UNVERIFIED and one.basis is Basis.DECLARED]
    if failed := [outcome for outcome in required if not (outcome.works(native) or outcome in converts)]:
        names = some((f"{outcome.cell.id} is {outcome.status}" for outcome in failed), 2)
        return f"{count(len(failed), 'required cell')} of {len(required)} failed: {names}"
    return unmatched(selection, [outcome.cell for outcome in required]) or absent(selection.filters, environment, where)


def required(source: CellSource, globs: Sequence[str], native: bool) -> tuple[list[Outcome], str]:
    """Runs the cells that these globs name. Gives them, and why they fail the run."""
    if not globs:
        return [], ""
    selection = Selection(source.catalog, Filters(), required=globs)
    possible = (cell for name in selection.backends for cell in selection.cells(name, BACKENDS[name].devices))
    asked = dict.fromkeys(cell.backend for cell in possible if selection.is_required(cell))
    outcomes = source.outcomes(
        [cell for name in asked for cell in source.cells_of(selection, name) if selection.is_required(cell)]
    )
    return outcomes, failure(selection, source.environment, outcomes, native, source.where)
