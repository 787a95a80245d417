"""The one lab of a pytest process."""

from __future__ import annotations

import os

import pytest

from matrix.lab import Lab, Settings

_LAB = pytest.StashKey[Lab]()


def lab_of(config: pytest.Config) -> Lab:
    if _LAB not in config.stash:
        python = config.getoption("doctor_python") or os.environ.get("DOCTOR_PYTHON")
        config.stash[_LAB] = Lab(Settings(python, use_cache=not config.getoption("doctor_no_cache"), jobs=1))
        config.add_cleanup(config.stash[_LAB].close)
    return config.stash[_LAB]
