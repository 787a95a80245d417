"""The ``doctor`` process's peak, and each backend's worker as the same cells run again and again."""

import subprocess
import sys
from contextlib import suppress

import psutil
from timing import DOCTOR, table

from matrix.jobs import Call, Job
from matrix.selection import Filters, Selection
from matrix.session import Session, Settings
from probes.backends import BACKENDS
from probes.runtime.cells import run_cell

MB = 1e6
ROUNDS = 4


def peak(*arguments: str) -> str:
    """Of that process alone, sampled every 10 ms."""
    process = psutil.Popen([*DOCTOR, *arguments], stdout=subprocess.DEVNULL)
    most = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            most = max(most, process.memory_info().rss)
            process.wait(0.01)
    return f"{most / MB:.0f} MB"


def worker_row(backend: str) -> list[str]:
    with Session(Settings(use_cache=False, jobs=1)) as session:
        cells = session.cells_of(Selection(session.catalog, Filters(backends=[backend])), backend)
        sizes = []
        for _ in range(ROUNDS):
            session.submit([Job(backend, Call(run_cell, cell)) for cell in cells])
            sizes.append(sum(child.memory_info().rss for child in psutil.Process().children()))
    growth = (sizes[-1] - sizes[1]) / (len(cells) * (ROUNDS - 2))
    return [backend, f"{len(cells):,}", *(f"{size / MB:.0f} MB" for size in sizes), f"{growth / 1e3:.1f} kB"]


rounds = (f"Round {number + 1}" for number in range(ROUNDS))
table(("Worker", "Cells a round", *rounds, "Growth a cell after round 2"), *map(worker_row, sys.argv[1:] or BACKENDS))
if not sys.argv[1:]:
    print()
    table(
        ("Command", "Peak of the `doctor` process"),
        ("`doctor --no-cache`", peak("--no-cache")),
        ("`doctor matrix --no-cache --json`", peak("matrix", "--no-cache", "--json")),
    )
