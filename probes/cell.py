"""Run one cell and give the verdict."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from probes import dtypes
from probes.api.backend import Execution
from probes.api.errors import BackendError
from probes.api.outcome import EAGER, Cell, Outcome, Status
from probes.backends import BACKENDS
from probes.case import Case
from probes.compare import Difference, difference
from probes.modes import EDGES, edges
from probes.ops import OPS
from probes.ops.low_precision import record_in
from probes.plugins import Source
from probes.scenarios import SCENARIOS


def case_of(cell: Cell, source: Source | None = None) -> Case:
    if source:
        from probes.ops.custom import load

    op = load(source)[cell.op] if source else OPS[cell.op]
    quantized = cell.dtype == "int8" and op.quantize
    return Case(record_in(op, cell.dtype) or op, cell.dtype, cell.variant, quantized, cell.mode)


def cases_of(cell: Cell, source: Source | None = None) -> Iterable[Case]:
    case = case_of(cell, source)
    return edges.cases(case) if cell.mode == EDGES else [case]


def _hidden_precision(dtype: str, execution: Execution) -> str | None:
    """A coarser precision that a kernel may use inside, where no runtime reports it."""
    if dtype == "float64":
        return "float32"
    return "tfloat32" if dtype == "float32" and execution.tfloat32 else None


def judge(
    cell: Cell, found: Difference, execution: Execution, tolerance: float, subject: str = "the result"
) -> Outcome:
    ran_in = execution.dtype
    hidden = _hidden_precision(cell.dtype, execution)
    if hidden and not ran_in and not found.within(tolerance) and found.within(dtypes.TOLERANCE[hidden]):
        ran_in = hidden
    tolerance = max(tolerance, dtypes.TOLERANCE.get(ran_in or "", 0.0))
    if not found.within(tolerance):
        return Outcome(cell, Status.WRONG, "compare", found.describe(tolerance, subject), error=found.error)
    if execution.on_cpu:
        return Outcome(cell, Status.EMULATED, None, f"ran on the CPU, not on {cell.device}", "cpu", found.error)
    if execution.on_cuda:
        return Outcome(cell, Status.EMULATED, None, f"ran on cuda, not on {cell.device}", "cuda", found.error)
    if execution.is_eager:
        return Outcome(cell, Status.EMULATED, None, "a graph break left it to eager mode", EAGER, found.error)
    if ran_in:
        how = "ran in" if execution.dtype else "is only as precise as"
        return Outcome(cell, Status.EMULATED, None, f"{how} {ran_in}, not {cell.dtype}", ran_in, found.error)
    return Outcome(cell, Status.OK, error=found.error)


def _run_case(cell: Cell, case: Case) -> Outcome:
    prefix = f"{case.title}: " if case.title else ""
    try:
        runner = BACKENDS[cell.backend].library().prepare(case, cell.device)
        outputs = runner.run()
    except BackendError as error:
        if error.status is Status.UNVERIFIED and cell.mode == EDGES:  # the other sizes may not even convert
            return Outcome(cell, error.status, error.stage, error.message)
        raise BackendError(error.status, error.stage, prefix + error.message, transient=error.transient) from None
    found = difference(outputs, case.expected, case.op.steps)
    outcome = judge(cell, found, runner.executed(), case.tolerance, case.result_names[found.output])
    if outcome.status is Status.WRONG:
        return replace(outcome, message=prefix + outcome.message)
    if unknown := [name for name, one in zip(case.result_names, case.expected) if one.size and np.isnan(one).all()]:
        return Outcome(cell, Status.SKIPPED, "compare", f"{unknown[0]} has no reference, as every value is at a kink")
    return outcome


def run(cell: Cell, source: Source | None = None) -> Outcome:
    """``source`` has the op, if a user added it. Raises ``BackendError`` where the backend gives no result."""
    if cell.op in SCENARIOS:
        return SCENARIOS[cell.op].run(cell)
    outcomes = []
    for case in cases_of(cell, source):
        outcomes.append(_run_case(cell, case))
        if outcomes[-1].status is Status.WRONG:
            return outcomes[-1]
    return max(outcomes, key=lambda one: (not one.works(), not one.works(native=True), one.error or 0.0))
