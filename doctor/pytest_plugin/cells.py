"""``--doctor-matrix``: the cells as test items.

A cell that works passes, one that was not tested is skipped, and one that fails is an expected
failure. Only a required cell, or an absent backend or device that was asked for, fails the run.
"""

from __future__ import annotations

from typing import Any

import pytest

from doctor.diagnosis import gates
from doctor.pytest_plugin import gathering
from doctor.pytest_plugin.marker import reason
from doctor.pytest_plugin.session import DoctorItem, session_of
from matrix.selection import FILTER_KINDS, Filters, Selection
from probes.api.outcome import Cell, Outcome, Status


class CellItem(DoctorItem):
    def __init__(self, *, cell: Cell, suite: CellSuite, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._cell = cell
        self._suite = suite

    def runtest(self) -> None:
        doctor_session = session_of(self.config)
        (outcome,) = doctor_session.outcomes([self._cell])
        environment = None if self._suite.has_run else doctor_session.environment.to_json()
        exempt = self._suite.selection.details([self._cell])["exempt"]
        gathering.attach(self, {"cell": outcome.to_json(), "environment": environment, "exempt": exempt})
        self._suite.has_run = True
        if not outcome.works(self.config.getoption("doctor_native")):
            self._conclude(outcome)

    def _conclude(self, outcome: Outcome) -> None:
        if outcome.status == Status.ERROR or self._suite.selection.is_required(outcome.cell):
            pytest.fail(reason(outcome), pytrace=False)
        if outcome.status in (Status.UNAVAILABLE, Status.UNVERIFIED):
            raise pytest.skip.Exception(reason(outcome), _use_item_location=True)
        pytest.xfail(reason(outcome))


class AbsentItem(DoctorItem):
    def __init__(self, *, why: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._why = why

    def runtest(self) -> None:
        pytest.fail(self._why, pytrace=False)


class CellSuite:
    def __init__(self, config: pytest.Config) -> None:
        filters = Filters(*(config.getoption(f"doctor_{kind}") for kind in FILTER_KINDS))
        core, required = config.getoption("doctor_core"), config.getoption("doctor_require")
        self.selection = Selection(session_of(config).catalog, filters, core, required)
        self.has_run = False

    def items(self, session: pytest.Session) -> list[pytest.Item]:
        doctor_session, selection = session_of(session.config), self.selection
        cells = [cell for backend in selection.backends for cell in doctor_session.cells_of(selection, backend)]
        items: list[pytest.Item] = [
            CellItem.from_parent(session, name=cell.id, nodeid=f"matrix::{cell.id}", cell=cell, suite=self)
            for cell in cells
        ]
        if why := gates.unmatched(selection, cells) or gates.absent(selection.filters, doctor_session.environment):
            items.append(AbsentItem.from_parent(session, name="asked_for", nodeid="matrix::asked_for", why=why))
        return items
