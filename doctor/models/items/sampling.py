"""A sample of any number of items, in one pass and in little memory."""

import math
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from probes.tasks.labels import number_in

_MOST_LABELS = 30_000
#: Of one query's passages at least so many are taken, so that there is an order to judge.
_FEWEST_IN_A_GROUP = 8

#: A text, a pair of texts, the path of a file or the bytes of one.
Value = str | tuple[str, str] | bytes


class Item(NamedTuple):
    value: Value
    #: A text, or a list for a token's tags. None if it has none.
    label: Any = None


class Items(NamedTuple):
    """What was drawn, and what it was drawn from."""

    drawn: list[Item]
    total: int
    every_label: Sequence[str] = ()
    #: How many of them all have one.
    labelled: int = 0
    #: What the file itself says that the labels' numbers stand for.
    label_names: Sequence[str] = ()
    #: For the report, as in "from columns query, passage", and what was passed over.
    found_in: str = ""
    left_out: str = ""
    #: A sentence on what the file leaves open, and how that was settled.
    doubt: str = ""


def _key(value: str | bytes) -> bytes:
    return blake2b(value if isinstance(value, bytes) else value.encode(errors="surrogatepass"), digest_size=8).digest()


def _some_of(group: dict[bytes, Item], most: int) -> list[Item]:
    """Up to half of them are the best labelled ones, which may be rare."""
    shuffled = [group[key] for key in sorted(group)]
    if len(shuffled) <= most:
        return shuffled
    best = sorted(shuffled, key=lambda item: -(number_in(item.label) or 0))[: most // 2]
    best = [item for item in best if (number_in(item.label) or 0) > 0]
    return [*best, *(item for item in shuffled if item not in best)][:most]


def _room(most: int, groups: int) -> int:
    """For the items of one group."""
    return max(_FEWEST_IN_A_GROUP, math.ceil(most / groups))


def _lowest(groups: dict[bytes, dict[bytes, Item]], most: int) -> dict[bytes, dict[bytes, Item]]:
    return {key: groups[key] for key in sorted(groups)[:most]}


def draw(items: Iterable[Item], most: int) -> Items:
    """Those with the lowest hashes, each once: the same ones whatever their order and the kind of file.

    Pairs that begin with the same text stay together.
    """
    groups: dict[bytes, dict[bytes, Item]] = {}
    labels: set[str] = set()
    total, labelled, highest = 0, 0, b"\xff" * 8
    for item in items:
        total += 1
        labelled += item.label is not None
        if isinstance(item.label, str) and len(labels) < _MOST_LABELS:
            labels.add(item.label)
        first, second = item.value if isinstance(item.value, tuple) else (item.value, "")
        if (key := _key(first)) > highest:
            continue
        group = groups.setdefault(key, {})
        # Of two labels for one item, the order of the rows is not to decide.
        group[_key(second)] = min(item, group.get(_key(second), item), key=lambda one: str(one.label))
        if len(group) > 2 * (room := _room(most, len(groups))):
            kept = {id(one) for one in _some_of(group, room)}
            groups[key] = {inner: one for inner, one in group.items() if id(one) in kept}
        if len(groups) > 2 * most:
            groups = _lowest(groups, most)
            highest = max(groups)
    groups = _lowest(groups, most)
    fits = sum(map(len, groups.values())) <= most
    room = most if fits else _room(most, len(groups))
    drawn = [item for group in groups.values() for item in _some_of(group, min(room, most))]
    return Items(drawn[:most], total, sorted(labels), labelled)
