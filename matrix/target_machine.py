"""A machine that is not here, known by its report or by a table that ships with the package.

``scripts/build_machines.py`` writes those tables.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matrix.catalog import Catalog
from matrix.cell_source import CellSource
from matrix.environment import BackendInfo, Environment
from matrix.selection import Selection
from probes.api.op_uses import DTYPE_OP
from probes.api.outcome import FAILURES, Basis, Cell, Fallback, Outcome, Status
from probes.backends import BACKENDS

FOLDER = Path(__file__).with_name("machines")
#: These say nothing about the op.
_NO_RESULT = (Status.UNAVAILABLE, Status.SKIPPED, Status.ERROR)


def outcome_of(cell: Cell, fields: Mapping[str, Any], basis: Basis) -> Outcome:
    """From a cell's JSON form."""
    stored = fields.get("fallback")
    fallback = Fallback(str(stored["summary"]), bool(stored["verified"]), stored.get("cell", "")) if stored else None
    found = Status(fields["status"]), fields.get("stage"), fields.get("message") or "", fields.get("runs_as")
    return Outcome(cell, *found, fields.get("error"), fallback, basis=basis)


def as_predicted(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """For a report. What was not run here is never ok."""
    return [
        replace(one, status=Status.UNVERIFIED) if one.status is Status.OK and one.basis is not Basis.RAN else one
        for one in outcomes
    ]


class TargetMachine(CellSource):
    """``name`` is what the user typed, and ``source`` says what is known of it and how."""

    def __init__(
        self,
        name: str,
        basis: Basis,
        source: str,
        environment: Environment,
        outcomes: Sequence[Outcome],
        catalog: Catalog,
        is_built_in: bool = False,
    ) -> None:
        self.name, self.basis, self.source, self.is_built_in = name, basis, source, is_built_in
        self.where, self._catalog = f"on {name}", catalog
        self._outcomes = {one.cell: one for one in outcomes if one.status not in _NO_RESULT}
        self._paths = {cell[:3] for cell in self._outcomes}
        listed = {backend: environment.backends.get(backend, BackendInfo(False)) for backend in BACKENDS}
        backends = {backend: self._with_cells(backend, info) for backend, info in listed.items()}
        self._environment = environment._replace(backends=backends)

    def _with_cells(self, backend: str, info: BackendInfo) -> BackendInfo:
        """Without the devices that the report did not look at."""
        devices = [one for one in info.devices if one.problem or self.has_cells(backend, one.name)]
        problem = info.problem or ("" if devices else f"{self.name} has no cells for it")
        return info._replace(devices=tuple(devices), problem=problem)

    @property
    def catalog(self) -> Catalog:
        return self._catalog

    @property
    def environment(self) -> Environment:
        return self._environment

    @property
    def backends(self) -> list[str]:
        """Those that it has cells for."""
        return [name for name in BACKENDS if self.has_cells(name)]

    @property
    def oldest_os(self) -> int:
        """For a Core ML target: the number of its iOS release. Otherwise 0."""
        return int((self.backend("coreml").build or {}).get("target") or 0)

    def has_cells(self, *parts: str) -> bool:
        """Takes a backend, and perhaps a device and a dtype."""
        return any(path[: len(parts)] == parts for path in self._paths)

    def accelerator(self, backend: str) -> str:
        """Its first device that is no CPU, or else the CPU."""
        usable = (one.name for one in self.backend(backend).devices if not one.problem)
        return next((name for name in usable if name != "cpu"), "cpu")

    def backend(self, name: str) -> BackendInfo:
        return self._environment.backends[name]

    def known(self, cell: Cell) -> Outcome | None:
        """An outcome that fails is false too, so compare with None."""
        return self._outcomes.get(cell)

    def why_no_tensors(self, cell: Cell) -> Outcome | None:
        """The outcome which shows that the cell's device has no tensors of its dtype, if it has none."""
        found = self.known(cell._replace(op=DTYPE_OP))
        return found if found is not None and found.status in FAILURES else None

    def _unknown(self, cell: Cell) -> Outcome:
        if problem := self.backend(cell.backend).why_unavailable(cell.device):
            return Outcome(cell, Status.UNAVAILABLE, "load", problem, basis=self.basis)
        return Outcome(cell, Status.SKIPPED, None, f"unknown: {self.name} has no such cell", basis=self.basis)

    def outcomes(self, cells: Sequence[Cell]) -> list[Outcome]:
        return [self._outcomes[cell] if cell in self._outcomes else self._unknown(cell) for cell in cells]

    def run(self, selection: Selection) -> list[Outcome]:
        """A cell that it lacks is listed only if it was asked for."""
        asked = selection.filters.backends_asked()
        cells = [cell for backend in selection.backends for cell in self.cells_of(selection, backend)]
        is_named = bool(selection.filters.ops or selection.filters.devices)
        return self.outcomes(
            [
                cell
                for cell in cells
                if cell in self._outcomes
                or selection.is_required(cell)
                or (is_named and (cell.backend in asked or self.has_cells(cell.backend)))
            ]
        )

    def describe(self) -> str:
        return f"For {self.name}: {self.source}. Nothing was run there for this answer."

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "basis": self.basis, "source": self.source}


def _tables() -> Iterator[dict[str, Any]]:
    return (json.loads(path.read_bytes()) for path in sorted(FOLDER.glob("*.json")))


def built_in_names() -> list[str]:
    return [name for table in _tables() for name in table["names"]]


def built_in(name: str, catalog: Catalog) -> TargetMachine | None:
    """Cells with one result share a row."""
    table, name = next((one for one in _tables() if name.lower() in one["names"]), None), name.lower()
    if table is None:
        return None
    basis = Basis(table["basis"])
    outcomes = [
        outcome_of(Cell.from_id(f"{path}/{op}"), row, basis)
        for row in table["rows"]
        for path in row["paths"].split()
        for op in row["ops"].split()
    ]
    environment = Environment.from_json(table["environment"])
    return TargetMachine(name, basis, table["source"], environment, outcomes, catalog, is_built_in=True)
