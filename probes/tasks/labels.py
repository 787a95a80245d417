"""From labels as people write them to the targets that a task's answers are compared with.

A reader gets the items, their labels, every name that occurs as a label, and the head's settings. It gives a target
for each item, which is None where the label means nothing to this model.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Callable, List, NamedTuple


class Labelled(NamedTuple):
    items: Sequence[Any]
    labels: Sequence[Any]
    #: Each label of the whole dataset once, and not only those of the sample.
    every_label: Sequence[str] = ()
    #: What the file itself says that its numbers stand for.
    names: Sequence[str] = ()


Reader = Callable[[Labelled, "Mapping[str, Any]"], List[Any]]
#: Among a few classes, "pos" may stand for "positive".
_ABBREVIATION, _FEW_CLASSES = 3, 5
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_RELEVANCES = {"relevant": 1.0, "positive": 1.0, "irrelevant": 0.0, "not relevant": 0.0, "negative": 0.0}


def _plain(name: Any) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("_", " ").casefold().split()).rstrip(".")


def label_text(label: Any) -> str:
    """A whole number is the same label however it was written."""
    text = str(label).strip()
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def number_in(label: Any) -> float | None:
    try:
        number = _TRUTHS[_plain(label)] if _plain(label) in _TRUTHS else float(str(label).replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def unused(given: Labelled, head: Mapping[str, Any]) -> list[Any]:
    return [None] * len(given.labels)


def numbers(given: Labelled, head: Mapping[str, Any]) -> list[Any]:
    return [_RELEVANCES.get(_plain(label), number_in(label)) for label in given.labels]


def numbers_or_names(given: Labelled, head: Mapping[str, Any]) -> list[Any]:
    return [label if number_in(label) is None else number_in(label) for label in given.labels]


def transcripts(given: Labelled, head: Mapping[str, Any]) -> list[Any]:
    return [label if isinstance(label, str) else None for label in given.labels]


def has_own_names(head: Mapping[str, Any]) -> bool:
    return not all(re.fullmatch(r"LABEL_\d+", name) for name in head.get("labels", ()))


def _index_by_name(head: Mapping[str, Any]) -> dict[str, int]:
    """A class may have several names, parted by commas. Its whole name counts before another's part."""
    names = list(enumerate(head.get("labels", ())))
    parts = {_plain(part): index for index, name in reversed(names) for part in name.split(",")}
    ids = {_plain(name): index for index, name in enumerate(head.get("label_ids", ()))}
    return {**parts, **ids, **{_plain(name): index for index, name in reversed(names)}}


def classes_in_order(given: Labelled, head: Mapping[str, Any]) -> list[str]:
    """For a model whose classes have no names: the labels in the order in which training code numbers them."""
    names, size = sorted(given.every_label), len(head.get("labels", ()))
    are_names = 2 * sum(number_in(name) is None for name in names) > len(names)
    are_known = all(_plain(name) in _index_by_name(head) for name in names)
    return names if are_names and not (has_own_names(head) or are_known) and size in (0, len(names)) else []


def _class_index(given: Labelled, head: Mapping[str, Any]) -> Callable[[Any], int | None]:
    by_name = {_plain(name): index for index, name in enumerate(classes_in_order(given, head))} or _index_by_name(head)
    size = len(head.get("labels", ())) or math.inf
    # Numbers that run past the last class begin at 1, or are another model's.
    found = [number_in(label) for label in given.every_label]
    are_indices = all(number.is_integer() and number < size for number in found if number is not None)
    are_named = given.names and all(_plain(name) in by_name for name in given.names)

    are_signs = set(found) == {-1, 1} and size in (2, math.inf)

    def index(label: Any) -> int | None:
        number = number_in(label)
        if are_signs and number is not None:
            return int(number > 0)
        if number is not None and are_named and 0 <= number < len(given.names):
            return by_name[_plain(given.names[int(number)])]
        if _plain(label) in by_name:
            return by_name[_plain(label)]
        begun = {index for name, index in by_name.items() if name.startswith(_plain(label)) and " " not in name}
        if number is None and len(_plain(label)) == _ABBREVIATION and len(begun) == 1 and size <= _FEW_CLASSES:
            return begun.pop()
        return int(number) if number is not None and are_indices and 0 <= number < size else None

    return index


def classes(given: Labelled, head: Mapping[str, Any]) -> list[Any]:
    """If the model knows only one of several labels, an accuracy on that one would mislead."""
    index = _class_index(given, head)
    found = [None if label is None or isinstance(label, list) else index(label) for label in given.labels]
    known = {target for target in found if target is not None}
    has_unknown = any(target is None and label is not None for label, target in zip(given.labels, found))
    return [None] * len(found) if has_unknown and len(known) < 2 else found


def class_sets(given: Labelled, head: Mapping[str, Any]) -> list[Any]:
    """A list of classes, or a 0 or 1 for each class."""
    index, size = _class_index(given._replace(every_label=()), head), len(head.get("labels", ()))

    def indices(label: Any) -> list[int] | None:
        parts = label if isinstance(label, list) else [] if label is None else re.split("[,;|]", label)
        if len(parts) == size and all(number_in(part) in (0, 1) for part in parts):
            return [position for position, part in enumerate(parts) if number_in(part)]
        found = [index(part) for part in parts]
        return None if label is None or None in found else sorted(set(found))  # type: ignore[arg-type]

    return list(map(indices, given.labels))


def class_names(given: Labelled, head: Mapping[str, Any]) -> list[Any]:
    names = head.get("labels", ())
    return [names[index] if names and index is not None else None for index in classes(given, head)]


def _kind(tag: str) -> str:
    return re.sub("^[BIES]-", "", tag)


def _is_digits(tag: Any) -> bool:
    return str(tag).isdigit()


def _spans_of_tags(text: str, tags: Sequence[str]) -> list[list[Any]] | None:
    words = list(re.finditer(r"\S+", text))
    if len(words) != len(tags):
        return None
    spans: list[list[Any]] = []
    before = "O"
    for word, tag in zip(words, tags):
        kind = _kind(tag)
        if kind != "O" and (kind != before or tag[:2] in ("B-", "S-")):
            spans.append([word.start(), word.end(), kind])
        elif kind != "O":
            spans[-1][1] = word.end()
        before = kind
    return spans


def _spans(text: str, label: Any, names: Sequence[str]) -> list[list[Any]] | None:
    parts = re.findall(r"[\w-]+", label) if isinstance(label, str) else label
    if not isinstance(parts, list):
        return None
    if all(isinstance(part, dict) and {"start", "end"} <= set(part) for part in parts):
        kinds = ("label", "entity_group", "entity", "type")
        return [[one["start"], one["end"], next((one[key] for key in kinds if key in one), "")] for one in parts]
    if all(isinstance(part, list) and len(part) == 3 for part in parts):
        return parts
    tags = [names[int(tag)] if _is_digits(tag) and int(tag) < len(names) else str(tag) for tag in parts]
    return _spans_of_tags(text, tags)


def entities(given: Labelled, head: Mapping[str, Any]) -> list[Any]:
    """A tag for each word, or spans of characters. Their kinds must be the model's."""
    names, kinds = given.names or head.get("labels", ()), {_kind(tag) for tag in head.get("labels", ())}
    found = [
        _spans(text, label, names) if isinstance(text, str) else None for text, label in zip(given.items, given.labels)
    ]
    return [spans if all(span[2] in kinds for span in spans or ()) else None for spans in found]


def has_numbered_tags(given: Labelled) -> bool:
    """Then only the model's own order can say what they stand for."""
    return not given.names and any(
        isinstance(label, list) and all(map(_is_digits, label)) and label for label in given.labels
    )
