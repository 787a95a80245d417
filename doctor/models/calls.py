"""The calls of a model that the user's inputs became."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from doctor.wording import count, listed, some
from probes.api.tasks import Annotation, Processing
from probes.tasks import UNKNOWN, labels, task_named

_T = TypeVar("_T")


class Call(NamedTuple):
    arrays: dict[str, np.ndarray]
    #: What to call it in a message.
    name: str
    #: One for each row that holds an item.
    annotations: Sequence[Annotation] = ()
    #: Calls that share it stay on one side of a split.
    group: str = ""


class Calls(NamedTuple):
    calls: list[Call]
    processing: Processing
    #: What counts as one input.
    unit: str = "call"
    #: What was read, for the report.
    notes: Sequence[str] = ()
    #: The labels of all the inputs, and what their file says that their numbers stand for.
    every_label: Sequence[str] = ()
    label_names: Sequence[str] = ()


def spread(items: Sequence[_T], most: int) -> list[_T]:
    """At most so many, from all over the list, which may be sorted by class."""
    return list(items) if len(items) <= most else [items[number * len(items) // most] for number in range(most)]


def _on_unread_labels(annotations: Sequence[Annotation], classes: Sequence[str]) -> list[str]:
    unread = [one.label for one in annotations if one.label is not None and one.target is None]
    if not unread:
        return []
    which = some(f"'{str(label)[:30]}'" for label in unread)
    known = f" Its classes are {some((name.partition(',')[0] for name in classes), 4)}." if classes else ""
    return [
        f"The labels of {count(len(unread), 'input')} mean nothing to this model, and were not used: {which}.{known}"
    ]


def with_targets(read: Calls) -> Calls:
    """Each label as the task compares it with an answer."""
    annotations, processing = [one for call in read.calls for one in call.annotations], read.processing
    if all(one.label is None for one in annotations):
        return read
    task, head, notes = task_named(processing.task), processing.decoding, list(read.notes)
    given = labels.Labelled(
        [one.item for one in annotations], [one.label for one in annotations], read.every_label, read.label_names
    )
    targets = iter(task.targets(given, head))
    calls = [
        call._replace(annotations=[one._replace(target=next(targets)) for one in call.annotations])
        for call in read.calls
    ]
    if task.targets is labels.classes and (in_order := labels.classes_in_order(given, head)):
        processing = processing._replace(decoding={**head, "labels": in_order})
        if task is not UNKNOWN:
            notes.append(on_class_order(in_order))
    if task.targets is labels.entities and labels.has_numbered_tags(given):
        notes.append(
            f"The tags are numbers, so they are taken in the model's order: {some(head.get('labels', ()), 9)}."
        )
    if task is not UNKNOWN:
        notes += _on_unread_labels([one for call in calls for one in call.annotations], head.get("labels", ()))
    return read._replace(calls=calls, processing=processing, notes=notes)


def on_class_order(classes: Sequence[str]) -> str:
    first = listed(classes) if len(classes) < 5 else some(classes)
    return f"The model does not name its classes, so they are taken in alphabetical order: {first}."
