"""The one doctor session of a pytest process."""

from __future__ import annotations

import os
from typing import Any

import pytest

from doctor.config import probe_files
from matrix.session import Session, Settings

_SESSION = pytest.StashKey[Session]()


class DoctorItem(pytest.Item):
    """A test that has no file."""

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name


def settings_of(config: pytest.Config) -> Settings:
    python, here = config.getoption("doctor_python") or os.environ.get("DOCTOR_PYTHON"), config.invocation_params.dir
    probes = probe_files([str(here / path) for path in config.getoption("doctor_probes")], str(here))
    return Settings(python, use_cache=not config.getoption("doctor_no_cache"), jobs=1, probes=probes)


def session_of(config: pytest.Config) -> Session:
    if _SESSION not in config.stash:
        config.stash[_SESSION] = Session(settings_of(config))
        config.add_cleanup(config.stash[_SESSION].close)
    return config.stash[_SESSION]
