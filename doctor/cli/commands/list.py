"""``doctor list``: the ops that optdoctor knows. It runs nothing."""

from argparse import Namespace
from typing import Any

from doctor.cli.commands import filters_of
from doctor.report import Report
from doctor.wording import count
from matrix.catalog import Catalog
from matrix.selection import Selection


def run(options: Namespace) -> Report:
    catalog = Catalog()
    selection = Selection(catalog, filters_of(options))
    ops: dict[str, dict[str, Any]] = {}
    for backend in selection.backends:
        for cell in selection.cells(backend, ["cpu"]):
            about = {"op": cell.op, "family": catalog.family(cell.op), "core": cell.op in catalog.core}
            entry = ops.setdefault(cell.op, {**about, "dtypes": {}})
            entry["dtypes"].setdefault(backend, []).append(cell.dtype)
    return Report("list", True, count(len(ops), "op"), details={"ops": [ops[op] for op in catalog.ops if op in ops]})
