"""What all tests share: a cache of their own, the command in a subprocess, and the other stacks."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parent.parent


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        try:
            return json.loads(self.out)
        except ValueError:
            pytest.fail(f"no JSON, and exit status {self.code}:\n{self.out}\n{self.err}", pytrace=False)

    @property
    def cells(self):
        return {cell["id"]: cell for cell in self.json["cells"]}

    @property
    def findings(self):
        return {finding["id"]: finding for finding in self.json["findings"]}


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """One cache for the whole run, so that a cell runs once. A test of the cache sets its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        for name in ("DOCTOR_PYTHON", "FORCE_COLOR", "NO_COLOR", "COLUMNS"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def doctor(isolated_environment, tmp_path_factory):
    """``doctor("matrix", "--json", env={...}, cwd=..., stdin="...")`` gives a ``Result``."""
    elsewhere = tmp_path_factory.mktemp("cwd")

    def run(*arguments, env=None, cwd=None, stdin="", timeout=600):
        done = subprocess.run(
            [sys.executable, "-m", "doctor", *map(str, arguments)],
            env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
            cwd=cwd or elsewhere,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            check=False,
        )
        return Result(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture(scope="session")
def stack():
    """``stack("2023")``, ``"py38"`` or ``"ortgpu"`` gives that interpreter, or skips the test."""
    folder = Path(os.environ.get("DOCTOR_TEST_STACKS") or ROOT / ".stacks").absolute()

    def python(name):
        path = folder / name / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
        if not path.exists():
            pytest.skip(f"the {name} stack is not in {folder}: `python tests/stacks.py {name}` builds it")
        return str(path)

    return python
