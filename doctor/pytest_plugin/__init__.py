"""The pytest plugin. Every pytest run loads this file, so the rest waits until it is used."""

from __future__ import annotations

from functools import partial

import pytest

_FILTERS = ("backend", "device", "dtype", "op", "mode")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("doctor", "optdoctor").addoption
    add("--doctor-matrix", action="store_true", help="run the chosen cells as the tests")
    add("--doctor-models", action="store_true", help="run the models in pyproject.toml as the tests")
    add("--doctor-core", action="store_true", help="choose only the core ops and dtypes")
    add_repeated = partial(add, action="append", default=[])
    for name in _FILTERS:
        add_repeated(f"--doctor-{name}", metavar="NAME", help=f"choose cells by {name}; takes a glob")
    add_repeated("--doctor-require", metavar="GLOB", help="fail the cells with these ids unless they work")
    add_repeated("--doctor-probes", metavar="FILE.py", help="add the ops in this file's OPS")
    add("--doctor-native", action="store_true", help="an emulated dtype does not count as working")
    add_repeated("--doctor-report", metavar="FILE", help="write a .json, .md, .html or .xml report")
    python_help = "examine this interpreter (default: DOCTOR_PYTHON, or the one running the tests)"
    add("--doctor-python", metavar="EXE", help=python_help)
    add("--doctor-no-cache", action="store_true", help="neither use nor store remembered results")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "requires_ops(*ops, dtype='float32', backend='torch', device='cpu', native=False): "
        "skip the test unless these ops work here",
    )
    if config.getoption("doctor_matrix") or config.getoption("doctor_models"):
        _ensure_unshadowed()
        from doctor.pytest_plugin import suites

        suites.configure(config)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    for marker in item.iter_markers("requires_ops"):
        _ensure_unshadowed()
        from doctor.pytest_plugin.marker import enforce

        enforce(item, marker)


def _ensure_unshadowed() -> None:
    from doctor import shadowing

    if complaint := shadowing.complaint():
        raise pytest.UsageError(complaint)
