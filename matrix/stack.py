"""The interpreter under test, examined without importing any backend."""

import ast
import os
import subprocess
import sys
from typing import NamedTuple

import probes
from matrix.errors import UsageError
from probes.backends import BACKENDS
from probes.protocol import MARK

PROBES = os.path.dirname(os.path.abspath(probes.__file__))
_START_SECONDS = 30
_asked: dict[str, subprocess.Popen[bytes]] = {}


class Stack(NamedTuple):
    #: What to start: it may be a wrapper script around ``executable``.
    command: str
    python: str
    executable: str
    platform: str
    packages: dict[str, str]
    #: The backends' modules that it can find.
    modules: list[str]
    #: Sizes and times of what an install touches.
    stamps: list[str]
    system: str
    cpu: str
    cpu_features: str = ""

    def has(self, backend: str) -> bool:
        return BACKENDS[backend].module in self.modules


def launcher(command: str, module: str) -> list[str]:
    return [command, os.path.join(PROBES, "launch.py"), module]


def _command_for(python: str) -> str:
    """An environment's folder stands for its interpreter. Links stay: a venv's python is one."""
    path = os.path.expanduser(python)
    if os.path.isdir(path):
        inside = [
            os.path.join(path, *parts) for parts in (("bin", "python"), ("Scripts", "python.exe"), ("python.exe",))
        ]
        path = next(filter(os.path.isfile, inside), path)
    return os.path.abspath(path) if os.path.dirname(path) else path


def _not_python(python: str, why: str) -> UsageError:
    return UsageError(f"cannot examine '{python}' as a Python interpreter: {why}")


def _ask(command: str) -> subprocess.Popen[bytes]:
    arguments = [*launcher(command, "inventory"), *(backend.module for backend in BACKENDS.values())]
    return subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def ask_early() -> None:
    """Have this interpreter's inventory taken for the next ``examine``, while this process does other work."""
    _asked[sys.executable] = _ask(sys.executable)


def examine(python: str | None = None) -> Stack:
    command = _command_for(python) if python else sys.executable
    try:
        process = _asked.pop(command, None) or _ask(command)
        printed, errors = process.communicate(timeout=_START_SECONDS)
    except OSError as error:
        reason = "it is a folder" if os.path.isdir(command) else str(error.strerror)
        raise _not_python(python or command, reason) from None
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        raise _not_python(python or command, f"it gave no answer in {_START_SECONDS} s") from None
    answers = [line[len(MARK) :] for line in printed.splitlines() if line.startswith(MARK)]
    if not answers:
        complaints = errors.decode(errors="replace").strip().splitlines()
        raise _not_python(python or command, complaints[-1][:200] if complaints else "it does not run Python")
    return Stack(command, **ast.literal_eval(answers[-1].decode()))
