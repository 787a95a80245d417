"""``doctor list``: the ops that optdoctor knows. It runs none."""

from argparse import Namespace
from typing import Any

from doctor.cli.commands import filters_of, open_session
from doctor.report import Report
from doctor.wording import count
from matrix.selection import Selection


def run(options: Namespace) -> Report:
    with open_session(options) as session:
        catalog = session.catalog
    selection = Selection(catalog, filters_of(options))
    ops: dict[str, dict[str, Any]] = {}
    for backend in selection.backends:
        for cell in selection.cells(backend, ["cpu"]):
            about = {"op": cell.op, "family": catalog.family(cell.op), "core": cell.op in catalog.core}
            entry = ops.setdefault(cell.op, {**about, "dtypes": {}})
            entry["dtypes"][backend] = list(dict.fromkeys([*entry["dtypes"].get(backend, ()), cell.dtype]))
    return Report("list", True, count(len(ops), "op"), details={"ops": [ops[op] for op in catalog.ops if op in ops]})
