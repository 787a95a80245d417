"""Gather the cells' and the models' outcomes, from any number of xdist workers, into one report."""

from __future__ import annotations

import json
from typing import Any

import pytest

from doctor import reports
from doctor.privacy import scrubbed
from doctor.report import Report
from doctor.reports import merged
from doctor.reports.summary import counts
from doctor.wording import count
from matrix.selection import Selection

_PROPERTY = "optdoctor"


def attach(item: pytest.Item, news: dict[str, Any]) -> None:
    """A test's properties travel with its report, also from another machine."""
    item.user_properties.append((_PROPERTY, json.dumps(scrubbed(news))))


class Gatherer:
    def __init__(self, config: pytest.Config, selection: Selection | None) -> None:
        self._paths = [str(config.invocation_params.dir / path) for path in config.getoption("doctor_report")]
        for path in self._paths:
            reports.ensure_savable(path)
        self._order = {op: position for position, op in enumerate(selection.catalog.ops if selection else ())}
        self._exempt: dict[str, None] = {}
        self._details = {
            "required": selection.required if selection else [],
            "native": config.getoption("doctor_native"),
        }
        self._each = config.getoption("dist", "no") == "each"
        self._cells: list[dict[str, Any]] = []
        self._models: list[tuple[str, reports.Document]] = []
        self._environments: dict[str, Any] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "call" or not (sent := dict(report.user_properties).get(_PROPERTY)):
            return
        news = json.loads(str(sent))
        stack = report.node.gateway.id if self._each else ""
        if "model" in news:
            self._models.append((stack, news["model"]))
            return
        self._cells.append({**news["cell"], "stack": stack} if stack else news["cell"])
        self._exempt.update(dict.fromkeys(news["exempt"]))
        if news["environment"]:
            self._environments[stack] = news["environment"]

    def _position(self, cell: dict[str, Any]) -> tuple[object, ...]:
        place = cell["backend"], cell["device"], cell.get("stack", "")
        return *place, self._order.get(cell["op"], 0), cell["mode"], cell["dtype"]

    def _of_cells(self, ok: bool) -> reports.Document:
        cells = sorted(self._cells, key=self._position)
        on = f" on {count(len(self._environments), 'stack')}" if self._each else ""
        verdict = f"{count(len(cells), 'cell')}{on}: {counts(cell['status'] for cell in cells)}"
        where = {"environment": self._environments.get("")}
        if self._each:
            where = {"stacks": dict(sorted(self._environments.items()))}
        details = {"cells": cells, **where, **self._details, "exempt": list(self._exempt)}
        return Report("matrix", ok, verdict, details=details).document()

    def _document(self, ok: bool) -> reports.Document:
        if not self._models:
            return self._of_cells(ok)
        models = merged.of_models(sorted(self._models, key=lambda pair: (pair[1]["models"][0]["name"], pair[0])))
        if not self._cells:
            return {**models, "ok": ok}
        cells = self._of_cells(ok)
        own = {name: models[name] for name in ("findings", "paths", "models", "notes")}
        return {**cells, **own, "verdict": f"{models['verdict']}. {cells['verdict']}"}

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for path in self._paths if self._cells or self._models else ():
            reports.save(self._document(session.exitstatus == pytest.ExitCode.OK), path)

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        from doctor.reports import grid, text

        if self._cells or self._models:
            terminalreporter.section("optdoctor")
            document = self._document(exitstatus == pytest.ExitCode.OK)
            for row in (*grid.of_models(document), *grid.lines(document, text.width())):
                terminalreporter.write_line(text.plain(row))
