"""``doctor history CELL``: what past releases did with one cell. It runs nothing."""

from argparse import Namespace

from doctor.cli.commands.reproduce import cell_of
from doctor.diagnosis import releases
from doctor.report import Report
from doctor.wording import listed
from matrix import atlas
from matrix.catalog import Catalog
from probes.api.outcome import Cell
from probes.backends import BACKENDS


def _verdict(cell: Cell, history: atlas.History) -> str:
    if not history.statuses:
        return f"The atlas has no results for {cell.id}"
    if len(history.working) == len(history.statuses):
        return f"{cell.id} works in every release that was measured"
    if not history.working:
        return f"No release that was measured has {cell.id}"
    return releases.advise([cell]).text.rstrip(".")


def run(options: Namespace) -> Report:
    cell, known = cell_of(options.cell, Catalog(use_cache=False)), atlas.shipped()
    history, machine = known.history(cell), known.machine
    note = (
        f"Measured on {machine['system']}, {machine['cpu']} ({machine['features']}). It says nothing of other "
        "releases, and your machine may differ: `doctor matrix` runs the cell here."
        if history.statuses
        else f"It covers single ops of {listed(BACKENDS[name].title for name in known.backends)}, on the CPU."
    )
    rows = [
        {"release": release, "status": history.statuses.get(release), "source": facts["source"]}
        for release, facts in known.releases(cell.backend).items()
    ]
    details = {"cell": cell.id, "history": rows if history.statuses else [], "machine": machine, "notes": [note]}
    return Report("history", bool(history.working), _verdict(cell, history), details=details)
