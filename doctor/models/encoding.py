"""Turn items into calls, with the model's own preprocessing."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from doctor import files
from doctor.file_types import lfs_pointer
from doctor.models.calls import Call, Calls
from doctor.models.items.sampling import Item, Items
from doctor.models.model import Model, reader
from doctor.wording import count
from matrix.errors import UsageError
from matrix.session import Session
from probes.api.tasks import RECORDING, TEXT, Annotation, Processing
from probes.runtime import npz, preprocessing
from probes.tasks import task_named

#: Unless the user asks for a number, no more inputs are taken than fit into this.
_MOST_BYTES = 320 << 20
_LONGEST_RECORDING = 30
_FEWEST_QUERIES = 4


class _Batch(NamedTuple):
    rows: list[Annotation]
    group: str


def _groups(items: Sequence[Item], pairs: str) -> Iterator[list[Annotation]]:
    """The rows that belong together: the passages of a query, or the two texts of a pair that is embedded."""
    if not isinstance(items[0].value, tuple):
        yield from ([Annotation(item.value, item.label)] for item in items)
    elif pairs == "apart":
        for number, (pair, label) in enumerate(items):
            yield [Annotation(text, label, group=str(number)) for text in pair]
    else:
        for number, (_, own) in enumerate(groupby(items, key=lambda item: item.value[0])):
            yield [Annotation(pair, label, group=str(number)) for pair, label in own]


def _batches(groups: list[list[Annotation]], size: int) -> Iterator[_Batch]:
    """A group is never parted by the split, unless there are too few to split them."""
    waiting: list[Annotation] = []
    for number, group in enumerate(groups):
        waiting += group
        if len(waiting) >= size or group is groups[-1]:
            shared = f"group {number}" if len(groups) >= _FEWEST_QUERIES else ""
            yield from (_Batch(waiting[start : start + size], shared) for start in range(0, len(waiting), size))
            waiting = []


def _as_files(items: Sequence[Item], folder: str) -> Iterator[Item]:
    for number, item in enumerate(items):
        if isinstance(item.value, bytes):
            with open(path := os.path.join(folder, f"row {number}"), "wb") as file:
                file.write(item.value)
            yield item._replace(value=path)
        elif why := lfs_pointer(files.read_bytes(str(item.value), 64)):
            raise UsageError(f"cannot use {item.value!s}: {why}.")
        else:
            yield item


def _on_what_was_read(items: Items, unit: str, taken: int) -> str:
    has_labels = any(item.label is not None for item in items.drawn)
    labels = f", {items.labelled:,} with labels" if 0 < items.labelled < items.total else " with labels" * has_labels
    told = [f"Read {count(items.total, unit)}{labels}", items.found_in]
    told += [f"and took {taken:,} of them"] if taken < items.total else []
    return ", ".join(filter(None, told)) + "." + (f" Left out {items.left_out}." if items.left_out else "")


def encoded(
    session: Session, model: Model, items: Items, processing: Processing, source: str, batch: int, is_capped: bool
) -> Calls:
    """Texts go ``batch`` to a call and other items one, unless the model fixes that number."""
    kind, encoding, folder = processing.reads, dict(processing.encoding), session.workspace()
    spec = next(spec for spec in model.inputs if spec.name == encoding["input"])
    fixed = [dim if isinstance(dim, int) else None for dim in (*(spec.dims or ()), "", "")]
    if kind == RECORDING and "most_samples" not in encoding:
        is_waveform = len(spec.dims or ()) == 2
        encoding["most_samples"] = (is_waveform and fixed[1]) or _LONGEST_RECORDING * encoding["rate"]
    drawn = items.drawn if kind == TEXT else list(_as_files(items.drawn, folder))
    pairs = task_named(processing.task).pairs
    batches = list(_batches(list(_groups(drawn, pairs)), fixed[0] or (batch if kind == TEXT else 1)))
    request = preprocessing.EncodingRequest(
        processing._replace(encoding=encoding), model.inputs, folder, _MOST_BYTES if is_capped else None
    )
    with reader(session, f"cannot use {source}") as executor:
        found = executor.run(preprocessing.from_batches, request, [[row.item for row in one.rows] for one in batches])
    calls, unreadable = [], [one.problem for one in found if one.problem]
    for number, ((rows, group), one) in enumerate(zip(batches, found, strict=False)):
        if not one.problem:
            rows = [row._replace(context=context) for row, context in zip(rows, one.contexts, strict=True)]
            # A transcript is of the whole recording.
            rows = [
                row._replace(label=None) if row.context.get("is_cut") and "pieces" in processing.decoding else row
                for row in rows
            ]
            is_own_file = kind != TEXT and not rows[0].item.startswith(folder)
            calls.append(
                Call(npz.load(one.path), rows[0].item if is_own_file else f"item {number} of {source}", rows, group)
            )
    if not calls:
        raise UsageError(f"cannot use {source}: {unreadable[0]}.")
    rows, are_pairs = [row for call in calls for row in call.annotations], isinstance(drawn[0].value, tuple)
    are_apart = are_pairs and pairs == "apart"
    notes = [_on_what_was_read(items, "pair" if are_pairs else kind, len(rows) // 2 if are_apart else len(rows))]
    if items.doubt:
        notes.append(items.doubt)
    if unreadable:
        notes.append(f"Left out {count(len(unreadable), 'file')} that cannot be read: {unreadable[0]}.")
    if cut := sum(bool(row.context.get("is_cut")) for row in rows):
        seconds = encoding["most_samples"] / encoding["rate"]
        notes.append(f"Of {count(cut, 'recording')} only the first {seconds:g} s were used, and no transcript.")
    unit = "pair" if are_pairs and not are_apart else kind
    return Calls(calls, processing, unit, notes, items.every_label, items.label_names)
