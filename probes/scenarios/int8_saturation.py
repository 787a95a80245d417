"""Quantize a matrix product with NNCF's defaults, which leave its weights all 8 bits.

An x86 CPU without VNNI adds pairs of products in 16 bits, and large values saturate there.
"""

from probes.api.outcome import Cell, Outcome
from probes.backends.nncf.library import quantize
from probes.backends.openvino.ops import CompiledOp
from probes.cell import case_of, judge
from probes.compare import difference


def run(cell: Cell) -> Outcome:
    case = case_of(cell._replace(op="matmul", variant=""))
    runner = CompiledOp(quantize(case, overflow_fix=bool(cell.variant)), case, cell.device)
    return judge(cell, difference(runner.run(), case.expected), runner.executed(), case.tolerance)
