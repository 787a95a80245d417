"""Run one cell and give the verdict."""

from __future__ import annotations

from probes import dtypes
from probes.api.backend import Execution
from probes.api.outcome import Cell, Outcome, Status
from probes.backends import BACKENDS
from probes.case import Case
from probes.compare import Difference, difference
from probes.ops import OPS
from probes.scenarios import SCENARIOS


def case_of(cell: Cell) -> Case:
    op = OPS[cell.op]
    return Case(op, cell.dtype, cell.variant, quantized=cell.dtype == "int8" and op.quantize)


def _hidden_precision(dtype: str, execution: Execution) -> str | None:
    """A coarser precision that a kernel may use inside, where no runtime reports it."""
    if dtype == "float64":
        return "float32"
    return "tfloat32" if dtype == "float32" and execution.tfloat32 else None


def judge(cell: Cell, found: Difference, execution: Execution, tolerance: float) -> Outcome:
    ran_in = execution.dtype
    hidden = _hidden_precision(cell.dtype, execution)
    if hidden and not ran_in and not found.within(tolerance) and found.within(dtypes.TOLERANCE[hidden]):
        ran_in = hidden
    tolerance = max(tolerance, dtypes.TOLERANCE.get(ran_in or "", 0.0))
    if not found.within(tolerance):
        return Outcome(cell, Status.WRONG, "compare", found.describe(tolerance), error=found.error)
    if execution.on_cpu:
        return Outcome(cell, Status.EMULATED, None, f"ran on the CPU, not on {cell.device}", "cpu", found.error)
    if execution.on_cuda:
        return Outcome(cell, Status.EMULATED, None, f"ran on cuda, not on {cell.device}", "cuda", found.error)
    if ran_in:
        how = "ran in" if execution.dtype else "is only as precise as"
        return Outcome(cell, Status.EMULATED, None, f"{how} {ran_in}, not {cell.dtype}", ran_in, found.error)
    return Outcome(cell, Status.OK, error=found.error)


def run(cell: Cell) -> Outcome:
    """Raises ``BackendError`` where the backend gives no result to compare."""
    if cell.op in SCENARIOS:
        return SCENARIOS[cell.op].run(cell)
    case = case_of(cell)
    runner = BACKENDS[cell.backend].library().prepare(case, cell.device)
    found = difference(runner.run(), case.expected, case.op.steps)
    return judge(cell, found, runner.executed(), case.tolerance)
