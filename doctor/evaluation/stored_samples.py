"""A few samples with the original's outputs, which travel in a result so that another machine can verify it."""

import os
import shutil
import zipfile
from collections.abc import Sequence
from itertools import count, takewhile

from matrix.errors import UsageError
from probes.api.trials import Sample
from probes.runtime import npz

FOLDER = "samples"
_MOST, _MOST_BYTES = 8, 4 << 20


def _sample(folder: str, number: int) -> Sample:
    stem = os.path.join(folder, FOLDER, str(number))
    return Sample(f"{stem}.inputs.npz", f"{stem}.outputs.npz")


def _is_whole(file: str) -> bool:
    try:
        return bool(npz.load(file))
    except (ValueError, OSError, EOFError, TypeError, zipfile.BadZipFile):
        return False


def read(folder: str) -> list[Sample]:
    samples = list(takewhile(lambda one: os.path.isfile(one.inputs), (_sample(folder, number) for number in count())))
    if damaged := [file for one in samples for file in (one.inputs, one.expected) if not _is_whole(file)]:
        raise UsageError(f"{damaged[0]} is damaged. Copy the whole folder again.")
    return samples


def write(folder: str, samples: Sequence[Sample]) -> list[Sample]:
    os.makedirs(os.path.join(folder, FOLDER), exist_ok=True)
    total = 0
    for number, sample in enumerate(samples[:_MOST]):
        total += os.path.getsize(sample.inputs) + os.path.getsize(sample.expected)
        if number and total > _MOST_BYTES:
            break
        shutil.copyfile(sample.inputs, _sample(folder, number).inputs)
        shutil.copyfile(sample.expected, _sample(folder, number).expected)
    return read(folder)
