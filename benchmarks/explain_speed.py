"""``doctor explain``: a usual log against importing torch, then time and memory as logs grow to the limit."""

import os
import random
import subprocess
import tempfile
from pathlib import Path

from timing import DOCTOR, in_turns, python, report, table

ERROR = b"RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'\n"
FRAME = b'  File "/env/site-packages/torch/nn/modules/module.py", line 1501, in _call_impl\n    return call(*args)\n'
SIZES = (16, 64, 255)
RANDOM = random.Random(0)


def steps(end: bytes) -> bytes:
    line = b"2025-01-02 03:04:05,%03d [rank0] INFO step %d loss %.4f lr 3e-4 saved to /runs/a%b"
    return b"".join(line % (number % 1000, number, RANDOM.random(), end) for number in range(15000))


BLOCKS = {
    "A training log": steps(b"\n"),
    "One line": steps(b" "),
    "One word": b"a" * 2**20,
    "Only tracebacks": (FRAME * 8 + ERROR) * 1200,
    "Random bytes": b"x" * 8 + RANDOM.randbytes(2**20),
}


def measure(block: bytes, megabytes: int, path: Path) -> tuple[float, float]:
    """CPU seconds and peak megabytes. The error comes last, so it is found only if all was read."""
    with open(path, "wb") as file:
        for _ in range(megabytes):
            file.write(block[: 2**20])
        file.write(b"\n" + ERROR)
    process = subprocess.Popen([*DOCTOR, "explain", path, "--no-run"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


with tempfile.TemporaryDirectory() as folder:
    log = Path(folder, "pasted.log")
    log.write_bytes(b"Traceback (most recent call last):\n" + FRAME * 40 + ERROR + b"torch 2.0.1+cpu\n")
    ours, theirs = in_turns([*DOCTOR, "explain", str(log), "--no-run"], python("import torch"), rounds=7)
    report("`doctor explain`, a usual log", ours, "`import torch`", theirs)
    rows = []
    for name, block in BLOCKS.items():
        seconds, peaks = zip(*(measure(block, size, log) for size in SIZES), strict=True)
        growth = (seconds[-1] / SIZES[-1]) / (seconds[0] / SIZES[0])
        rows.append((name, *(f"{each:.1f} s" for each in seconds), f"{growth:.2f}×", f"{max(peaks):.0f} MB"))
    print()
    table(("Log", *(f"{size} MB" for size in SIZES), "Time a byte, largest to smallest", "Peak"), *rows)
