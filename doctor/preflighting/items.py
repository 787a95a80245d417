"""The kinds of fault that items of data can have, and the findings that they fold into. A kind is one entry."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from doctor.report import ERROR, WARNING, Finding
from doctor.wording import count, gist, listed


class Kind(NamedTuple):
    """The title may use {items}. A fault may bring the code that follows the fix."""

    title: str
    cause: str
    fix: str
    severity: str = ERROR


KINDS = {
    "data-unreadable": Kind("The data raises when it is asked for {items}", "", "Mend those items, or leave them out."),
    "transform-raises": Kind(
        "The transform raises on {items}", "", "Make the transform handle those items, or leave them out."
    ),
    "transform-returns-none": Kind(
        "The model would get None for {items}",
        "NNCF may raise nothing, and calibrate on nothing.",
        "Return the model's inputs on every path through the transform.",
    ),
    "data-label": Kind("A label is left in {items}", "", "Have the transform return the input alone:"),
    "data-input-name": Kind("The input names are wrong in {items}", "", "Have the transform use the model's names:"),
    "data-type": Kind("The model cannot take the type of {items}", "", "Convert it in the transform:"),
    "data-dtype": Kind("The dtype is wrong in {items}", "", "Convert it in the transform:"),
    "data-device": Kind("The device is wrong in {items}", "", "Move it in the transform:"),
    "data-layout": Kind("The layout is wrong in {items}", "", "Move the channel axis in the transform:"),
    "data-batch-axis": Kind("The shape lacks the batch axis in {items}", "", "Add it in the transform:"),
    "data-shape": Kind("The shape is wrong in {items}", "", "Resize or reshape it in the transform."),
    "data-index": Kind(
        "An index is out of range in {items}", "", "Use the tokenizer or the vocabulary that belongs to the model."
    ),
    "data-rejected": Kind(
        "The model fails on {items}", "", "Check their shape, dtype and device against an input that works."
    ),
    "data-empty": Kind(
        "There are no values in {items}",
        "",
        "Leave those items out, or mend the slice or the filter that empties them.",
    ),
    "data-not-finite": Kind(
        "There is NaN or infinity in {items}",
        "One such value spoils the range of every layer after it, and a quantizer raises nothing.",
        "Leave those items out, or mend the step that makes them, such as a division by zero.",
    ),
    "data-constant": Kind(
        "The data is constant in {items}",
        "Ranges that are measured on it fit no real input.",
        "Give real samples, and check that the transform uses its item.",
        WARNING,
    ),
    "data-scale": Kind(
        "The data seems to be on the wrong scale in {items}",
        "",
        "Unless the model does take this scale, preprocess the data as in training:",
        WARNING,
    ),
}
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
    return f"item{'s' * (len(indices) > 1)} {listed(parts)}"


class Faults:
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

    def _finding(self, name: str) -> Finding:
        kind, indices = KINDS[name], sorted(self._indices[name])
        examples = [f"Item {index}: {gist(detail, 300)}" for detail, index in self._examples[name].items()]
        return Finding(
            name,
            kind.severity,
            kind.title.format(items=numbered(indices)),
            "\n".join(filter(None, (*examples, kind.cause))),
            kind.fix if self._commands[name] else f"{kind.fix[:-1]}.",
            self._commands[name],
            [label for label in self._inputs[name] if label],
            [f"item {index}" for index in indices],
        )

    def findings(self) -> list[Finding]:
        return [self._finding(name) for name in KINDS if name in self._indices]
