"""The matrix's jobs. A cached run names them and must not pay for numpy, so they import their code when run."""

from probes.api.models import Target
from probes.api.outcome import Cell, Outcome


def run_cell(cell: Cell) -> Outcome:
    from probes.cell import run

    return run(cell)


def time_workload(target: Target, name: str, rows: int) -> float:
    from probes.workload import measure

    return measure(target.backend, target.device, target.dtype, name, rows)
