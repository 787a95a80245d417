"""``--doctor-matrix``: the cells as test items.

A cell that works passes, one that was not tested is skipped, and one that fails is an expected
failure. Only a required cell, or an absent backend or device that was asked for, fails the run.
"""

from __future__ import annotations

from typing import Any

import pytest

from doctor.diagnosis import gates
from doctor.pytest_plugin import gathering
from doctor.pytest_plugin.gateways import Gateways
from doctor.pytest_plugin.marker import reason
from doctor.pytest_plugin.session import session_of
from matrix.errors import UsageError
from matrix.selection import KINDS, Filters, Selection
from probes.api.outcome import Cell, Outcome, Status


class _Item(pytest.Item):
    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name


class CellItem(_Item):
    def __init__(self, *, cell: Cell, suite: _Suite, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._cell = cell
        self._suite = suite

    def runtest(self) -> None:
        doctor_session = session_of(self.config)
        (outcome,) = doctor_session.outcomes([self._cell])
        gathering.attach(self, outcome, None if self._suite.has_run else doctor_session.environment)
        self._suite.has_run = True
        if not outcome.works(self.config.getoption("doctor_native")):
            self._conclude(outcome)

    def _conclude(self, outcome: Outcome) -> None:
        if outcome.status == Status.ERROR or self._suite.selection.is_required(outcome.cell):
            pytest.fail(reason(outcome), pytrace=False)
        if outcome.status in (Status.UNAVAILABLE, Status.UNVERIFIED):
            raise pytest.skip.Exception(reason(outcome), _use_item_location=True)
        pytest.xfail(reason(outcome))


class AbsentItem(_Item):
    def __init__(self, *, why: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._why = why

    def runtest(self) -> None:
        pytest.fail(self._why, pytrace=False)


class _Suite:
    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.has_run = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        doctor_session = session_of(session.config)
        cells = [
            cell for backend in self.selection.backends for cell in doctor_session.cells_of(self.selection, backend)
        ]
        items[:] = [
            CellItem.from_parent(session, name=cell.id, nodeid=f"matrix::{cell.id}", cell=cell, suite=self)
            for cell in cells
        ]
        if why := gates.unmatched(self.selection, cells) or gates.absent(
            self.selection.filters, doctor_session.environment
        ):
            items.append(AbsentItem.from_parent(session, name="asked_for", nodeid="matrix::asked_for", why=why))
        for item in items:
            session.ihook.pytest_itemcollected(item=item)


def configure(config: pytest.Config) -> None:
    filters = Filters(*(config.getoption(f"doctor_{kind}") for kind in KINDS))
    try:
        selection = Selection(
            session_of(config).catalog, filters, config.getoption("doctor_core"), config.getoption("doctor_require")
        )
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(gathering.Gatherer(config, selection))
            config.pluginmanager.register(Gateways(config))
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    config.args = []  # the project's own tests are not collected
    config.pluginmanager.register(_Suite(selection))
