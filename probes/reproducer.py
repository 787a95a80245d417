"""Write a cell as a script that needs numpy and the backend, and not optdoctor.

The script prints the cell's status on its last line. A refusal ends in the library's traceback.
"""

from probes.api.outcome import Cell
from probes.backends import BACKENDS
from probes.cell import case_of
from probes.scenarios import SCENARIOS, scripts


def script(cell: Cell) -> str:
    if cell.op in SCENARIOS:
        text = getattr(scripts, cell.op)(cell)
    else:
        text = BACKENDS[cell.backend].reproducer(case_of(cell), cell.device)
    return f'"""Reproduces {cell.id}."""\n\n{text}'
