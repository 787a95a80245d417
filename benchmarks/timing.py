"""Time commands against each other, and print Markdown tables."""

from __future__ import annotations

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

import doctor
import matrix
import probes
from probes.runtime.loading import send_nothing

DOCTOR = [sys.executable, "-m", "doctor"]

# As pip does for the yardsticks. Under PYTHONDONTWRITEBYTECODE a checkout is compiled anew in every process.
for package in (doctor, matrix, probes):
    compileall.compile_dir(package.__path__[0], quiet=1)

_cache = tempfile.TemporaryDirectory()
os.environ["DOCTOR_CACHE_DIR"] = _cache.name
send_nothing()  # for the yardsticks too, or they would wait for the network


def python(code: str) -> list[str]:
    return [sys.executable, "-c", code]


def seconds(command: Sequence[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, cwd=_cache.name, capture_output=True, check=True)
    return time.perf_counter() - start


def watched(command: Sequence[object], folder: object = None) -> tuple[float, int, str]:
    """Its seconds, the peak resident bytes of it and its workers together, and what it printed."""
    with tempfile.TemporaryFile("w+") as printed:
        process = psutil.Popen(list(map(str, command)), cwd=folder or _cache.name, stdout=printed)
        start, most = time.perf_counter(), 0
        while process.poll() is None:
            with suppress(psutil.Error):
                most = max(most, sum(one.memory_info().rss for one in (process, *process.children(recursive=True))))
            time.sleep(0.1)
        printed.seek(0)
        if process.returncode:
            raise RuntimeError(f"exit status {process.returncode}: {printed.read()[:2000]}")
        return time.perf_counter() - start, most, printed.read()


def table(head: Sequence[str], *rows: Sequence[str]) -> None:
    print("| " + " | ".join(head) + " |\n|" + "---|" * len(head))
    for row in rows:
        print("| " + " | ".join(row) + " |")


def _shown(times: Sequence[float]) -> str:
    scale, unit = (1, "s") if min(times) >= 1 else (1000, "ms")
    return f"{scale * statistics.median(times):.3g} {unit} ({scale * min(times):.3g} to {scale * max(times):.3g})"


def report(what: str, ours: Sequence[float], yardstick: str, theirs: Sequence[float]) -> None:
    ratio = statistics.median(ours) / statistics.median(theirs)
    table(
        ("What", "Median (range)", "Yardstick", "Median (range)", "Ratio"),
        (what, _shown(ours), yardstick, _shown(theirs), f"{ratio:.2f}×"),
    )


def in_turns(one: Sequence[str], other: Sequence[str], rounds: int) -> tuple[list[float], list[float]]:
    """Alternating, so that a change in the machine's load meets both. The first round only warms up."""
    pairs = [(seconds(one), seconds(other)) for _ in range(rounds + 1)][1:]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
