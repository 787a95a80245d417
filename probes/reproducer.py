"""Write a cell as a script that needs numpy and the backend, and not optdoctor.

The script prints the cell's status on its last line. A refusal ends in the library's traceback.
The cases of ``--mode edges`` follow each other, and the first that fails ends it.
"""

from __future__ import annotations

from probes.api.outcome import Cell
from probes.backends import BACKENDS
from probes.cell import cases_of
from probes.plugins import Source
from probes.scenarios import SCENARIOS, scripts


def script(cell: Cell, source: Source | None = None) -> str:
    if cell.op in SCENARIOS:
        text = getattr(scripts, cell.op)(cell)
    else:
        text = "\n".join(
            (f"print({case.title!r})\n" if case.title else "") + BACKENDS[cell.backend].reproducer(case, cell.device)
            for case in cases_of(cell, source)
        )
    return f'"""Reproduces {cell.id}."""\n\n{text}'
