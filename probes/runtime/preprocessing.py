"""Turn the user's items, or a Python iterable of theirs, into a file for each call."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from probes.api.errors import stage
from probes.api.models import TensorSpec
from probes.api.tasks import TEXT, Processing
from probes.calibration.reading import is_tensor, to_array
from probes.prediction.encoder import Context, UnreadableItem
from probes.prediction.predictor import ENCODERS
from probes.runtime import npz, user_code


class EncodingRequest(NamedTuple):
    processing: Processing
    inputs: Sequence[TensorSpec]
    folder: str
    #: Once the calls are this large together, the other batches are left out.
    most_bytes: int | None


class EncodedBatch(NamedTuple):
    path: str = ""
    contexts: Sequence[Context] = ()
    #: Why there is no call: its file is no picture, or no recording.
    problem: str = ""


def _write(items: Iterable[Mapping[str, Any]], folder: str) -> list[str]:
    paths = []
    with stage("build"):
        for number, item in enumerate(items):
            paths.append(os.path.join(folder, f"item {number}.npz"))
            npz.save(paths[-1], item)
    return paths


def _array(value: Any) -> np.ndarray:
    return np.asarray(to_array(value) if is_tensor(value) else value)


def _named(items: Iterable[Any], names: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
    for item in items:
        if not isinstance(item, Mapping):
            values = item if isinstance(item, (tuple, list)) else [item]
            others = [f"value {position}" for position in range(len(names), len(values))]
            item = dict(zip([*names, *(["labels"] if names and len(others) == 1 else others)], values))
        yield {name: _array(value) for name, value in item.items() if value is not None}


def from_calls(items: Iterable[Any], names: Sequence[str], folder: str) -> list[str]:
    """An item is a mapping by input name, a tuple in the inputs' order with perhaps the labels last, or one tensor."""
    return _write(_named(items, names), folder)


def from_function(place: str, function: str, names: Sequence[str], most: int, folder: str) -> list[str]:
    return user_code.call(place, function, lambda items: from_calls(itertools.islice(items, most), names, folder))[0]


def from_batches(request: EncodingRequest, batches: Sequence[Sequence[Any]]) -> list[EncodedBatch]:
    """With the very code that a result's ``predict`` runs."""
    processing, found, size = request.processing, [], 0
    # A half-precision model is fed float32, like any other.
    inputs = [{**spec._asdict(), "dtype": spec.dtype.replace("bfloat16", "float32")} for spec in request.inputs]
    with stage("build"):
        encoder = ENCODERS[processing.reads](processing.folder, processing.encoding, inputs)
        for number, batch in enumerate(batches):
            try:
                arrays, contexts = encoder(batch)
            except UnreadableItem as error:
                if processing.reads == TEXT:
                    raise
                found.append(EncodedBatch(problem=str(error)))
                continue
            found.append(EncodedBatch(os.path.join(request.folder, f"call {number}.npz"), contexts))
            npz.save(found[-1].path, arrays)
            size += sum(values.nbytes for values in arrays.values())
            if request.most_bytes and size > request.most_bytes:
                break
    return found
