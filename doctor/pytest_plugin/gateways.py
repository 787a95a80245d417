"""What ``--doctor-matrix`` and ``--doctor-models`` need of pytest-xdist's gateways."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pytest

from matrix import stack
from matrix.errors import UsageError


class Gateways:
    def __init__(self, config: pytest.Config) -> None:
        self._lost = False
        # No cell can crash an xdist worker. One that dies cannot start, and xdist would retry without end.
        if getattr(config.option, "maxworkerrestart", "") is None:
            config.option.maxworkerrestart = "0"

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        """xdist would start ``popen//python=EXE`` with this interpreter's ``sys.path``. Examine it from here."""
        for spec in (spec for spec in specs if spec.popen and not spec.via):
            if spec.python:
                spec.env.setdefault("DOCTOR_PYTHON", spec.python)
                spec.python = None
            if python := spec.env.get("DOCTOR_PYTHON"):
                try:
                    stack.examine(python)
                except UsageError as error:
                    raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        self._lost = self._lost or error is not None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """A stack that was not tested did not pass."""
        if self._lost:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
