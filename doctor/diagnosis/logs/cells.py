"""Run the cells that a log names, and say what they did here."""

from collections.abc import Iterator, Sequence

from doctor.diagnosis.logs.kind import USUAL, Named
from doctor.wording import gist, listed, place
from matrix.catalog import Catalog
from matrix.environment import Environment
from matrix.op_names import op_for_kernel
from probes.api.outcome import FAILURES, Cell, Outcome, Status
from probes.backends import BACKENDS

#: A log that names hundreds of ops still gets a quick answer.
_MOST_OPS = 6


def _dtypes(named: str, possible: Sequence[str]) -> Sequence[str]:
    """A message that names no dtype stands for the op in all of them."""
    if named == USUAL:
        return ["float32"] if "float32" in possible else possible[:1]
    return [named] if named else possible


def resolve(named: Sequence[Named], catalog: Catalog) -> list[Cell]:
    found: dict[str, list[Cell]] = {}
    for backend, device, dtype, name, route in dict.fromkeys(named):
        if op := op_for_kernel(name, catalog):
            support = catalog.support(op, backend)
            variant = route if route in support["variants"] else ""
            cells = (Cell(backend, device, each, op, variant) for each in _dtypes(dtype, support["dtypes"]))
            found.setdefault(op, []).extend(filter(catalog.has, cells))
    return list(dict.fromkeys(cell for cells in list(found.values())[:_MOST_OPS] for cell in cells))


def _result(outcome: Outcome) -> str:
    way = outcome.fallback
    fallback = f" Fallback: {way.summary} ({'checked' if way.verified else 'converts'})." if way else ""
    if outcome.status in FAILURES:
        return f"fails here too ({outcome.status}).{fallback or ' No fallback worked.'}"
    passed = {
        Status.OK: "works",
        Status.EMULATED: f"works, as {outcome.runs_as}",
        Status.UNVERIFIED: "converts, and cannot be run here",
    }
    if outcome.status in passed:
        return f"{passed[outcome.status]}."
    return f"was not run: {gist(outcome.message, 100).rstrip('.')}.{fallback}"


def _sentences(outcomes: Sequence[Outcome]) -> Iterator[str]:
    groups: dict[tuple[Cell, str], list[str]] = {}
    for outcome in outcomes:
        groups.setdefault((outcome.cell._replace(dtype=""), _result(outcome)), []).append(outcome.cell.dtype)
    for (cell, result), dtypes in groups.items():
        route = f", converted from {cell.variant}," if cell.variant else ""
        yield f"{cell.op} in {listed(dtypes)} on {place(cell.device)}{route} {result}"


def describe(outcomes: Sequence[Outcome], environment: Environment) -> str:
    if not outcomes:
        return ""
    backend = outcomes[0].cell.backend
    stack = f"{BACKENDS[backend].title} {environment.backends[backend].version}".strip()
    text = f"With {stack}, " + "\n".join(_sentences(outcomes))
    none_fails = all(outcome.works() or outcome.status == Status.UNVERIFIED for outcome in outcomes)
    return f"{text} So the op does not fail here." if none_fails else text
