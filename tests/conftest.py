"""What all tests share: a cache of their own, the command in a subprocess, and the other stacks."""

import compileall
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parent.parent

if "PYTEST_XDIST_WORKER" in os.environ:  # the runtimes' idle threads would spin on the other test's core
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each command and each of its workers would compile the source anew."""
    for package in ("doctor", "matrix", "probes"):
        compileall.compile_dir(ROOT / package, quiet=2)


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
    """``stack("2023")``, or another name from ``stacks.py``, gives that interpreter, or skips the test."""
    folder = Path(os.environ.get("DOCTOR_TEST_STACKS") or ROOT / ".stacks").absolute()

    def python(name):
        path = folder / name / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
        if not path.exists():
            pytest.skip(f"the {name} stack is not in {folder}: `python tests/stacks.py {name}` builds it")
        return str(path)

    return python


@pytest.fixture(scope="session")
def overview(doctor):
    """A plain ``doctor`` on the current stack."""
    return doctor("--json")


@pytest.fixture
def in_workers(tmp_path):
    """``in_workers(code)`` gives the environment under which each worker runs that code first."""

    def environment(code):
        folder = tmp_path / "hooks"
        folder.mkdir(exist_ok=True)
        body = textwrap.indent(textwrap.dedent(code), "    ")
        head = 'import os, sys\nif sys.argv[-1:] == ["worker"]:\n    os.environ["ORT_DISABLE_TELEMETRY"] = "1"\n'
        (folder / "sitecustomize.py").write_text(head + body, encoding="utf-8")
        return {"PYTHONPATH": str(folder)}

    return environment


@pytest.fixture
def on_softmax(in_workers):
    """``on_softmax(line)``: the real ONNX Runtime, which runs that line when it is given a Softmax."""

    def environment(line):
        return in_workers(f"""
            import ctypes, signal, subprocess, time, onnxruntime
            real = onnxruntime.InferenceSession.__init__
            def start(self, model, *arguments, **options):
                if b"Softmax" in model:
                    {line}
                real(self, model, *arguments, **options)
            onnxruntime.InferenceSession.__init__ = start
        """)

    return environment


@pytest.fixture
def spoilt_by_softmax(in_workers):
    """As ``on_softmax``, but nothing loads after it: OpenVINO 2023.0 is so on some CPUs after an int8 convolution."""

    def environment(line):
        return in_workers(f"""
            import pathlib, onnxruntime
            real, failure = onnxruntime.InferenceSession.__init__, RuntimeError("could not create a primitive")
            is_spoilt = False
            def start(self, model, *arguments, **options):
                global is_spoilt
                if is_spoilt:
                    raise failure
                if b"Softmax" in (model if isinstance(model, bytes) else pathlib.Path(model).read_bytes()):
                    is_spoilt = True
                    {line}
                real(self, model, *arguments, **options)
            onnxruntime.InferenceSession.__init__ = start
        """)

    return environment


@pytest.fixture
def nvidia_smi(tmp_path):
    """``nvidia_smi(line)`` gives an environment whose ``nvidia-smi`` prints that line."""
    if sys.platform == "win32":
        pytest.skip("the stand-in for nvidia-smi is a shell script")

    def environment(line):
        program = tmp_path / "bin" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\necho '{line}'\n")
        program.chmod(0o755)
        return {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}

    return environment
