"""Run the cells, the models or both in place of a project's own tests."""

from __future__ import annotations

from typing import Protocol

import pytest

from doctor.pytest_plugin.gateways import Gateways
from doctor.pytest_plugin.gathering import Gatherer
from matrix.errors import UsageError


class Suite(Protocol):
    def items(self, session: pytest.Session) -> list[pytest.Item]: ...


class _Collector:
    def __init__(self, suites: list[Suite]) -> None:
        self._suites = suites

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        items[:] = [item for suite in self._suites for item in suite.items(session)]
        for item in items:
            session.ihook.pytest_itemcollected(item=item)


def configure(config: pytest.Config) -> None:
    suites: list[Suite] = []
    selection = None
    try:
        if config.getoption("doctor_matrix"):
            from doctor.pytest_plugin.cells import CellSuite

            suites.append(cells := CellSuite(config))
            selection = cells.selection
        if config.getoption("doctor_models"):
            from doctor.pytest_plugin.models import ModelSuite

            suites.append(ModelSuite(config))
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(Gatherer(config, selection))
            config.pluginmanager.register(Gateways(config))
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    config.args = []  # the project's own tests are not collected
    config.pluginmanager.register(_Collector(suites))
