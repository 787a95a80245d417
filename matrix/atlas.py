"""What past releases did with each cell, on one machine. ``scripts/build_atlas.py`` measures and writes it.

It is advice: it holds only for the releases that it lists, and never decides a status here.
"""

import json
import os
from functools import cache
from typing import Any, NamedTuple

from packaging.version import Version

from probes.api.outcome import Cell, Status

PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "atlas.json")
DEVICE = "cpu"
#: A history is a letter for each release. Other statuses say nothing about a release, and are left out.
LETTERS = {Status.OK: "+", Status.EMULATED: "~", Status.WRONG: "W", Status.UNSUPPORTED: "x", Status.CRASHED: "C"}
UNKNOWN = "."
_STATUSES = {letter: status for status, letter in LETTERS.items()}


def parse_version(version: str) -> tuple[int, ...]:
    """For comparing: ``2.1`` equals ``2.1.0+cpu``. What is no version comes first."""
    try:
        return (*Version(version).release, 0, 0)[:3]
    except ValueError:
        return 0, 0, 0


class History(NamedTuple):
    """The status of one cell in each release that gave one, oldest first."""

    statuses: dict[str, Status]

    def works_in(self, release: str) -> bool:
        return self.statuses[release] in (Status.OK, Status.EMULATED)

    @property
    def working(self) -> list[str]:
        return [release for release in self.statuses if self.works_in(release)]

    @property
    def since(self) -> str | None:
        """The release from which it works in every later one that was measured."""
        first = None
        for release in reversed(self.statuses):
            if not self.works_in(release):
                break
            first = release
        return first


class Atlas:
    def __init__(self, data: dict[str, Any]) -> None:
        self.machine: dict[str, str] = data["machine"]
        self._backends: dict[str, dict[str, Any]] = data["backends"]

    @property
    def backends(self) -> list[str]:
        return list(self._backends)

    def releases(self, backend: str) -> dict[str, dict[str, Any]]:
        """Oldest first, each with its build and what else was measured of it."""
        return dict(self._backends.get(backend, {}).get("releases", {}))

    def facts_of(self, backend: str, version: str) -> dict[str, Any]:
        """Of the release with the same first two numbers, if there is one."""
        alike = (
            facts
            for name, facts in self.releases(backend).items()
            if parse_version(name)[:2] == parse_version(version)[:2]
        )
        return next(alike, {})

    def history(self, cell: Cell) -> History:
        cells = self._backends.get(cell.backend, {}).get("cells", {}) if cell.device == DEVICE and not cell.mode else {}
        letters = next((row for row, ops in cells.get(cell.dtype, {}).items() if f" {cell.op} " in f" {ops} "), "")
        pairs = zip(self.releases(cell.backend), letters, strict=False)
        return History({release: _STATUSES[letter] for release, letter in pairs if letter != UNKNOWN})

    def first_with(self, backend: str, fact: str, least: int = 1) -> str | None:
        """The first release whose ``ir``, ``opset`` or ``numpy2`` was measured as at least this."""
        return next((name for name, facts in self.releases(backend).items() if facts.get(fact, 0) >= least), None)


def read(path: str) -> Atlas:
    with open(path, "rb") as file:
        return Atlas(json.load(file))


@cache
def shipped() -> Atlas:
    return read(PATH)
