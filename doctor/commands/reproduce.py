"""``doctor reproduce CELL``: a standalone script for a bug report."""

from __future__ import annotations

from argparse import Namespace

from matrix.catalog import Catalog
from matrix.errors import UsageError
from matrix.selection import KINDS, named_cell
from probes.reproducer import script


def run(options: Namespace) -> str:
    parts = options.cell.split("/")
    if len(parts) != len(KINDS):
        raise UsageError(
            f"'{options.cell}' is not one cell's id. An id is backend/device/dtype/op: torch/cpu/float16/conv2d."
        )
    return script(named_cell(Catalog(use_cache=False), *parts))
