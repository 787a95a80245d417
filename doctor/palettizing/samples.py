"""A few calls with the original's outputs, which travel with a package so that a Mac can verify it."""

from __future__ import annotations

import os
import shutil
import zipfile
from collections.abc import Sequence
from itertools import count, takewhile

from doctor.checking.attempt import LOSSY_DB
from doctor.optimizing.track import Pair
from matrix.errors import UsageError
from probes.models import calls
from probes.models.fidelity import Fidelity

FOLDER = "samples"
_MOST, _MOST_BYTES = 8, 4 << 20
#: What Core ML's float16 arithmetic may add to the error of the weights: as much again.
_ARITHMETIC_DB = 3.0


def _pair(folder: str, number: int) -> Pair:
    stem = os.path.join(folder, FOLDER, str(number))
    return f"{stem}.inputs.npz", f"{stem}.outputs.npz"


def _is_whole(file: str) -> bool:
    try:
        return bool(calls.load(file))
    except (ValueError, OSError, EOFError, TypeError, zipfile.BadZipFile):
        return False


def stored(folder: str) -> list[Pair]:
    pairs = list(takewhile(lambda pair: os.path.isfile(pair[0]), (_pair(folder, number) for number in count())))
    if damaged := [file for pair in pairs for file in pair if not _is_whole(file)]:
        raise UsageError(f"{damaged[0]} is damaged. Copy the whole folder again.")
    return pairs


def store(folder: str, pairs: Sequence[Pair]) -> list[Pair]:
    os.makedirs(os.path.join(folder, FOLDER), exist_ok=True)
    total = 0
    for number, pair in enumerate(pairs[:_MOST]):
        total += sum(map(os.path.getsize, pair))
        if number and total > _MOST_BYTES:
            break
        for source, place in zip(pair, _pair(folder, number), strict=True):
            shutil.copyfile(source, place)
    return stored(folder)


def miss(found: Fidelity, weights_db: float | None, gate_db: float | None) -> str:
    """Why a run is not what the weights promised, or nothing."""
    least = gate_db or LOSSY_DB
    least = least if weights_db is None else min(least, weights_db - _ARITHMETIC_DB)
    return (
        found.describe() + f", and needs {least:.1f}" * (not found.fault) if found.fault or found.snr_db < least else ""
    )
