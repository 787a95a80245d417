"""``doctor reproduce CELL``: a standalone script for a bug report."""

from argparse import Namespace

from doctor.cli.commands import open_session
from matrix.catalog import Catalog
from matrix.errors import UsageError
from matrix.jobs import Call
from matrix.selection import KINDS, named_cell
from probes.api.outcome import Cell
from probes.reproducer import script


def cell_of(name: str, catalog: Catalog) -> Cell:
    parts = name.split("/")
    if len(parts) != len(KINDS):
        raise UsageError(f"'{name}' is not one cell's id. An id is backend/device/dtype/op: torch/cpu/float16/conv2d.")
    return named_cell(catalog, *parts)


def run(options: Namespace) -> str:
    with open_session(options) as session:
        cell = cell_of(options.cell, session.catalog)
        source = session.catalog.source(cell.op)
        return session.run_on_probes(Call(script, cell, source)) if source else script(cell)
