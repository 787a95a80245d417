"""Find, for each cell that fails, the first alternative that gives the right result."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from matrix.catalog import Catalog
from probes import dtypes
from probes.api.outcome import FAILURES, Cell, Fallback, Outcome, Status
from probes.backends import BACKENDS
from probes.modes import AUTOCAST, BACKWARD, COMPILE

_WITHOUT = {AUTOCAST: "run it in float32, with autocast off", COMPILE: "keep it out of torch.compile"}
_NARROWER = {"float64": ("float32", "which is less precise"), "int64": ("int32", "if the values fit")}


def alternatives(cell: Cell, catalog: Catalog) -> Iterator[tuple[Cell, str]]:
    """Each with its summary, from the smallest change to the largest."""
    support = catalog.support(cell.op, cell.backend)
    wider = ("float32",) if catalog.is_quantized(cell) else dtypes.WIDER.get(cell.dtype, ())
    wider = () if support.get("any_dtype") else wider
    variants = () if cell.dtype == "int4" else support["variants"].items()  # its records have none
    options = [(cell._replace(dtype=dtype), f"run it in {dtype}") for dtype in wider]
    options += [(cell._replace(variant=name), summary) for name, summary in variants]
    for dtype in wider[:1]:
        options += [(cell._replace(variant=name, dtype=dtype), f"{summary}, in {dtype}") for name, summary in variants]
    if cell.mode in _WITHOUT:  # the mode itself may be at fault
        dtype, summary = "float32" if cell.mode == AUTOCAST else cell.dtype, _WITHOUT[cell.mode]
        trained = cell._replace(dtype=dtype, mode=BACKWARD)
        options.append((trained if catalog.has(trained) else trained._replace(mode=""), summary))
    if cell.device != "cpu":
        options.append((cell._replace(device="cpu"), "run it on the CPU"))
        options += [(cell._replace(device="cpu", dtype=dtype), f"run it on the CPU in {dtype}") for dtype in wider[:1]]
    if cell.dtype in _NARROWER:
        dtype, catch = _NARROWER[cell.dtype]
        options.append((cell._replace(dtype=dtype), f"run it in {dtype}, {catch}"))
    if (runtime := BACKENDS[cell.backend].runtime) != cell.backend:  # a quantizer: its runtime has the float op
        options.append((cell._replace(backend=runtime, dtype="float32"), "leave it in float32"))
    return ((other, summary) for other, summary in options if catalog.has(other))


def _needs_one(outcome: Outcome) -> bool:
    return outcome.status in FAILURES or (outcome.status == Status.UNAVAILABLE and outcome.cell.device != "cpu")


def with_fallbacks(
    outcomes: Sequence[Outcome], catalog: Catalog, run: Callable[[list[Cell]], list[Outcome]]
) -> list[Outcome]:
    """Runs every failed cell's first alternative, then the second of those still open, and so on."""
    untried = {outcome.cell: alternatives(outcome.cell, catalog) for outcome in outcomes if _needs_one(outcome)}
    found: dict[Cell, Fallback] = {}
    while attempts := {
        cell: one for cell, options in untried.items() if cell not in found and (one := next(options, None))
    }:
        results = run([other for other, _ in attempts.values()])
        for (cell, (other, summary)), result in zip(attempts.items(), results, strict=True):
            if result.works() or result.status == Status.UNVERIFIED:
                found[cell] = Fallback(summary, result.works(), other.id)
    return [
        replace(outcome, fallback=found[outcome.cell]) if outcome.cell in found else outcome for outcome in outcomes
    ]
