"""The sizes that a package takes. Core ML wants a limit for every dynamic axis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from probes.models import calls
from probes.models.signature import Port

BATCH = "batch"
_MOST_ROWS, _LONGEST = 64, 512


def sizes(ports: Sequence[Port], call: str) -> dict[str, int]:
    """Of each dynamic axis in that call."""
    feeds = calls.load(call)
    return {name: feeds[port.name].shape[axis] for port in ports for axis, name in port.dynamic_axes.items()}


def limits(seen: Iterable[dict[str, int]]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, size in (item for one in seen for item in one.items()):
        found[name] = max(found.get(name, _MOST_ROWS if name == BATCH else _LONGEST), 2 * size)
    return found
