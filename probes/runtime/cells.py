"""The matrix's jobs. A cached run names them and must not pay for numpy, so they import their code when run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from probes.api.models import Target
from probes.api.outcome import Cell, Outcome
from probes.plugins import Source

if TYPE_CHECKING:
    from probes.custom_catalog import Described


def run_cell(cell: Cell, source: Source | None = None) -> Outcome:
    from probes.cell import run

    return run(cell, source)


def describe_ops(source: Source) -> Described:
    from probes.custom_catalog import describe

    return describe(source)


def time_workload(target: Target, name: str, rows: int) -> float:
    from probes.workload import measure

    return measure(target.backend, target.device, target.dtype, name, rows)


def workload_turn(target: Target, name: str, by_cpu_time: bool) -> float:
    from probes.workload import turn

    return turn(target.backend, target.device, name, by_cpu_time)
