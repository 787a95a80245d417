"""The one doctor session of a pytest process."""

from __future__ import annotations

import os

import pytest

from matrix.session import Session, Settings

_SESSION = pytest.StashKey[Session]()


def session_of(config: pytest.Config) -> Session:
    if _SESSION not in config.stash:
        python = config.getoption("doctor_python") or os.environ.get("DOCTOR_PYTHON")
        config.stash[_SESSION] = Session(Settings(python, use_cache=not config.getoption("doctor_no_cache"), jobs=1))
        config.add_cleanup(config.stash[_SESSION].close)
    return config.stash[_SESSION]
