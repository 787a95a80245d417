"""Gather the faults of items of data, by their kind."""

from __future__ import annotations

from typing import NamedTuple

_EXAMPLES = 3


class DataFault(NamedTuple):
    """One kind of fault, in all the items that have it."""

    kind: str
    indices: list[int]
    #: A few messages, each with its item's index.
    examples: dict[str, int]
    inputs: list[str]
    #: Code that mends it.
    command: str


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

    def by_kind(self) -> list[DataFault]:
        return [
            DataFault(
                kind,
                sorted(indices),
                self._examples[kind],
                list(filter(None, self._inputs[kind])),
                self._commands[kind],
            )
            for kind, indices in self._indices.items()
        ]
