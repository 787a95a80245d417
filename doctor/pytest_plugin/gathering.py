"""Gather the cells' outcomes, from any number of xdist workers, into one report."""

from __future__ import annotations

import json
from typing import Any

import pytest

from doctor import reports
from doctor.privacy import scrubbed
from doctor.report import Report
from doctor.reports.summary import counts
from doctor.wording import count
from matrix.environment import Environment
from matrix.selection import Selection
from probes.api.outcome import Outcome

_PROPERTY = "optdoctor"


def attach(item: pytest.Item, outcome: Outcome, environment: Environment | None) -> None:
    """A test's properties travel with its report, also from another machine."""
    news = {"cell": outcome.to_json(), "environment": environment and environment.to_json()}
    item.user_properties.append((_PROPERTY, json.dumps(scrubbed(news))))


class Gatherer:
    def __init__(self, config: pytest.Config, selection: Selection) -> None:
        self._paths = [str(config.invocation_params.dir / path) for path in config.getoption("doctor_report")]
        for path in self._paths:
            reports.ensure_savable(path)
        self._order = {op: position for position, op in enumerate(selection.catalog.ops)}
        self._details = {"required": selection.required, "native": config.getoption("doctor_native")}
        self._each = config.getoption("dist", "no") == "each"
        self._cells: list[dict[str, Any]] = []
        self._environments: dict[str, Any] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "call" or not (sent := dict(report.user_properties).get(_PROPERTY)):
            return
        news = json.loads(str(sent))
        stack = report.node.gateway.id if self._each else ""
        self._cells.append({**news["cell"], "stack": stack} if stack else news["cell"])
        if news["environment"]:
            self._environments[stack] = news["environment"]

    def _position(self, cell: dict[str, Any]) -> tuple[object, ...]:
        return cell["backend"], cell["device"], cell.get("stack", ""), self._order.get(cell["op"], 0), cell["dtype"]

    def _document(self, ok: bool) -> reports.Document:
        cells = sorted(self._cells, key=self._position)
        on = f" on {count(len(self._environments), 'stack')}" if self._each else ""
        verdict = f"{count(len(cells), 'cell')}{on}: {counts(cell['status'] for cell in cells)}"
        where = {"environment": self._environments.get("")}
        if self._each:
            where = {"stacks": dict(sorted(self._environments.items()))}
        return Report("matrix", ok, verdict, details={"cells": cells, **where, **self._details}).document()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for path in self._paths if self._cells else ():
            reports.save(self._document(session.exitstatus == pytest.ExitCode.OK), path)

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        from doctor.reports import grid, text

        if self._cells:
            terminalreporter.section("optdoctor")
            rows = grid.lines(self._document(exitstatus == pytest.ExitCode.OK), text.width())
            for row in rows:
                terminalreporter.write_line(text.printable("".join(piece for piece, _ in row)).rstrip())
