"""The user's own code: call ``file.py:function`` or ``module:function``, and find its lines on the stack."""

from __future__ import annotations

import dis
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib import import_module
from types import FrameType
from typing import Any, Callable

from probes.api.errors import BackendError, stage
from probes.api.faults import SourceLine
from probes.api.outcome import Status
from probes.api.wire import ROOT

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_FRAMEWORKS = ("torch", "torchvision", "numpy", "transformers", "diffusers", "timm", "accelerate", "doctor", ROOT)
_CALLS_THE_MODEL = f"{ROOT}.backends.torch.adapter"


def _from_file(path: str) -> Any:
    """Its folder goes on the path, as for a script, so that it can import its neighbours."""
    sys.path.append(os.path.dirname(os.path.abspath(path)))
    name = f"optdoctor_user_{os.path.splitext(os.path.basename(path))[0]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _function(place: str, name: str) -> Callable[[], Any]:
    if place not in sys.modules:
        sys.path.append(os.getcwd())
    module = _from_file(place) if place.lower().endswith(".py") else import_module(place)
    if not callable(getattr(module, name, None)):
        raise BackendError(Status.UNSUPPORTED, "build", f"{place} has no function '{name}'")
    return getattr(module, name)


def call(place: str, name: str) -> tuple[Any, tuple[SourceLine, ...]]:
    """What the function returns, and its last line."""
    try:
        with stage("build"):
            function = _function(place, name)
            result, code = function(), getattr(function, "__code__", None)
    except SystemExit as error:
        raise BackendError(Status.UNSUPPORTED, "build", f"it called sys.exit({error.code!r})") from None
    if code is None:
        return result, ()
    return result, (source_line(code.co_filename, max(line or 0 for _, line in dis.findlinestarts(code))),)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_installed(file: str) -> bool:
    return f"-packages{os.sep}" in file


@lru_cache(maxsize=None)
def _is_standard(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen", "<eval_with_key")) and not is_installed(file)


def is_own(frame: FrameType) -> bool:
    """Whether it runs the user's code, and not Python's, a framework's or ours."""
    return package_of(frame) not in _FRAMEWORKS and not _is_standard(frame.f_code.co_filename)


def source_line(file: str, line: int, folder: str = "") -> SourceLine:
    """The file as the user would type it in that folder, and for an installed package without its place."""
    path, here = os.path.abspath(os.path.join(folder, file)), os.path.join(folder or os.getcwd(), "")
    if is_installed(path):
        return SourceLine(path.rpartition(f"-packages{os.sep}")[2], line)
    return SourceLine(path[len(here) :] if path.startswith(here) else path, line)


def stack_from(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    """Each frame with its line, from this one out to where the model was called."""
    while frame and frame.f_globals.get("__name__") != _CALLS_THE_MODEL:
        yield frame, frame.f_lineno
        frame = frame.f_back


def lines_in(stack: Iterable[tuple[FrameType, int]]) -> list[SourceLine]:
    """The user's, with the files as Python names them."""
    return [SourceLine(frame.f_code.co_filename, line) for frame, line in stack if is_own(frame)]


def as_typed(lines: Iterable[SourceLine], folder: str = "") -> tuple[SourceLine, ...]:
    return tuple(dict.fromkeys(source_line(*line, folder) for line in lines))


def own_lines(frame: FrameType | None) -> tuple[SourceLine, ...]:
    return as_typed(lines_in(stack_from(frame)))
