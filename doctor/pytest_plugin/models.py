"""``--doctor-models``: each model of ``pyproject.toml`` as a test item, which fails where ``doctor check`` would."""

from __future__ import annotations

from typing import Any

import pytest

from doctor import config as configs
from doctor.pytest_plugin import gathering
from doctor.pytest_plugin.session import DoctorItem, session_of, settings_of
from doctor.reports import terminal, text
from doctor.workflows.check import configured, project
from doctor.workflows.check.configured import ConfiguredModel
from matrix.errors import UsageError
from matrix.session import MODEL_SECONDS, Session


class ModelItem(DoctorItem):
    def __init__(self, *, model: ConfiguredModel, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._model = model._replace(native=model.native or self.config.getoption("doctor_native"))

    def runtest(self) -> None:
        settings = settings_of(self.config)._replace(
            timeout=MODEL_SECONDS, custom_ops=self._model.custom_ops, probes=()
        )
        with Session(settings) as session:
            try:
                document = project.check(session, self._model).document()
            except UsageError as error:
                document = project.refusal(session, self._model, error).document()
        gathering.attach(self, {"model": document})
        if not document["ok"]:
            pytest.fail("\n".join(map(text.plain, terminal.lines(document, text.width()))), pytrace=False)


class ModelSuite:
    def __init__(self, config: pytest.Config) -> None:
        self._models = configured.models(configs.find(), session_of(config).catalog)

    def items(self, session: pytest.Session) -> list[pytest.Item]:
        return [
            ModelItem.from_parent(session, name=model.name, nodeid=f"models::{model.name}", model=model)
            for model in self._models
        ]
