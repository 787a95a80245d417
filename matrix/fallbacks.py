"""Find, for each cell that fails, the first alternative that gives the right result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from matrix.catalog import Catalog
from probes import dtypes
from probes.backends import BACKENDS
from probes.outcome import FAILURES, UNAVAILABLE, UNVERIFIED, Cell, Fallback, Outcome

_NARROWER = {"float64": ("float32", "which is less precise"), "int64": ("int32", "if the values fit")}


def alternatives(cell: Cell, catalog: Catalog) -> Iterator[tuple[Cell, str]]:
    """Each with its summary, from the smallest change to the largest."""
    support = catalog.support(cell.op, cell.backend)
    wider = ("float32",) if catalog.is_quantized(cell) else dtypes.WIDER.get(cell.dtype, ())
    wider = () if support.get("any_dtype") else wider
    variants = support["variants"].items()
    ways = [(cell._replace(dtype=dtype), f"run it in {dtype}") for dtype in wider]
    ways += [(cell._replace(variant=name), summary) for name, summary in variants]
    ways += [
        (cell._replace(variant=name, dtype=dtype), f"{summary}, in {dtype}")
        for name, summary in variants
        for dtype in wider[:1]
    ]
    if cell.device != "cpu":
        ways.append((cell._replace(device="cpu"), "run it on the CPU"))
        ways += [(cell._replace(device="cpu", dtype=dtype), f"run it on the CPU in {dtype}") for dtype in wider[:1]]
    if cell.dtype in _NARROWER:
        dtype, catch = _NARROWER[cell.dtype]
        ways.append((cell._replace(dtype=dtype), f"run it in {dtype}, {catch}"))
    if "float32" not in BACKENDS[cell.backend].dtypes:  # a quantizer: its runtime has the float op
        ways += [
            (cell._replace(backend=name, dtype="float32"), "leave it in float32")
            for name in BACKENDS[cell.backend].needs
        ]
    return ((way, summary) for way, summary in ways if catalog.has(way))


def _needs_one(outcome: Outcome) -> bool:
    return outcome.status in FAILURES or (outcome.status == UNAVAILABLE and outcome.cell.device != "cpu")


def with_fallbacks(
    outcomes: Sequence[Outcome], catalog: Catalog, run: Callable[[list[Cell]], list[Outcome]]
) -> list[Outcome]:
    """Runs every failed cell's first alternative, then the second of those still open, and so on."""
    untried = {outcome.cell: alternatives(outcome.cell, catalog) for outcome in outcomes if _needs_one(outcome)}
    found: dict[Cell, Fallback] = {}
    while attempts := {cell: one for cell, ways in untried.items() if cell not in found and (one := next(ways, None))}:
        results = run([way for way, _ in attempts.values()])
        for (cell, (way, summary)), result in zip(attempts.items(), results, strict=True):
            if result.works() or result.status == UNVERIFIED:
                found[cell] = Fallback(summary, result.works(), way.id)
    return [
        replace(outcome, fallback=found[outcome.cell]) if outcome.cell in found else outcome for outcome in outcomes
    ]
