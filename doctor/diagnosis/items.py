"""Gather the faults of items of data, and fold them into findings."""

from collections.abc import Sequence
from itertools import groupby

from doctor.diagnosis.catalogue import DATA_FAULTS
from doctor.report import Finding
from doctor.wording import count, gist, listed

_EXAMPLES = 3
_MOST_NAMED = 40
_SHORTEST_RUN = 11


def numbered(indices: Sequence[int]) -> str:
    """``items 2, 5 and 20 to 80``."""
    parts: list[str] = []
    for _, pairs in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        run = [str(index) for _, index in pairs]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) >= _SHORTEST_RUN else run
    if parts[_MOST_NAMED:]:
        parts[_MOST_NAMED:] = [f"more, {count(len(indices), 'item')} in all"]
    return f"{'items' if len(indices) > 1 else 'item'} {listed(parts)}"


class ItemFaults:
    """Keeps numbers and a few messages, and nothing of the items."""

    def __init__(self) -> None:
        self._indices: dict[str, dict[int, None]] = {}
        self._examples: dict[str, dict[str, int]] = {}
        self._inputs: dict[str, dict[str, None]] = {}
        self._commands: dict[str, str] = {}

    def add(self, index: int, kind: str, detail: str, name: str = "", command: str = "") -> None:
        self._indices.setdefault(kind, {})[index] = None
        self._inputs.setdefault(kind, {})[name] = None
        self._commands[kind] = self._commands.get(kind) or command
        examples = self._examples.setdefault(kind, {})
        if len(examples) < _EXAMPLES and (index not in examples.values() or kind == "data-input-name"):
            examples.setdefault(detail, index)

    def has(self, index: int) -> bool:
        return any(index in indices for indices in self._indices.values())

    def _finding(self, kind: str) -> Finding:
        entry, indices = DATA_FAULTS[kind], sorted(self._indices[kind])
        examples = [f"Item {index}: {gist(detail, 300)}" for detail, index in self._examples[kind].items()]
        command = self._commands[kind]
        entry = entry._replace(command=command, fix=entry.fix if command else f"{entry.fix[:-1]}.")
        inputs, evidence = list(filter(None, self._inputs[kind])), [f"item {index}" for index in indices]
        return entry.finding(kind, {"items": numbered(indices)}, examples)._replace(nodes=inputs, evidence=evidence)

    def findings(self) -> list[Finding]:
        return [self._finding(kind) for kind in DATA_FAULTS if kind in self._indices]
