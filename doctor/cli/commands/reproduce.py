"""``doctor reproduce CELL``: a standalone script for a bug report."""

from argparse import Namespace

from matrix.catalog import Catalog
from matrix.errors import UsageError
from matrix.selection import KINDS, named_cell
from probes.api.outcome import Cell
from probes.reproducer import script


def cell_of(name: str) -> Cell:
    parts = name.split("/")
    if len(parts) != len(KINDS):
        raise UsageError(f"'{name}' is not one cell's id. An id is backend/device/dtype/op: torch/cpu/float16/conv2d.")
    return named_cell(Catalog(use_cache=False), *parts)


def run(options: Namespace) -> str:
    return script(cell_of(options.cell))
