"""The user's own code: call ``file.py:function`` or ``module:function``, and find its lines on the stack."""

from __future__ import annotations

import dis
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Callable

from probes.api.errors import BackendError, stage
from probes.api.faults import SourceLine
from probes.api.outcome import Status
from probes.api.wire import ROOT

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_FRAMEWORKS = ("torch", "torchvision", "numpy", "transformers", "diffusers", "timm", "accelerate", "doctor", ROOT)
_CALLS_THE_MODEL = f"{ROOT}.backends.torch.adapter"


def _module_name(path: Path) -> tuple[Path, str]:
    """The folder from which the file is imported, and its name there. In a package, that lies above the package."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    if len(parts) == 1 and re.search(rb"^\s*from \.", path.read_bytes(), re.MULTILINE):  # a package with no __init__.py
        root, parts = root.parent, [root.name, *parts]
    return root, ".".join(parts)


def _put_first(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def module_from_file(place: str) -> Any:
    """As Python runs a script, but under a name by which a spawned process can import it, so not as ``__main__``."""
    path = Path(place).resolve()
    root, name = _module_name(path)
    _put_first(root)
    _put_first(path.parent)
    taken = sys.modules.get(name)
    if "." in path.stem or (taken and getattr(taken, "__file__", None) != str(path)):
        name = f"optdoctor_user_{path.stem.replace('.', '_')}"
    if package := name.rpartition(".")[0]:
        _put_first(root)  # a file that is named as its package would stand in for it
        import_module(package)
        if package.partition(".")[0] not in {neighbour.stem for neighbour in path.parent.glob("*.py")}:
            _put_first(path.parent)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _as_script(place: str) -> Iterator[None]:
    """It sees no arguments, as it may parse them on import. A spawned process finds no main module of ours to run."""
    before = sys.argv, sys.modules["__main__"]
    sys.argv, sys.modules["__main__"] = [place], ModuleType("__main__")
    try:
        with stage("build"):
            yield
    except SystemExit as error:
        hint = ". If it parses arguments, it got none, so they need defaults" if error.code == 2 else ""
        raise BackendError(Status.UNSUPPORTED, "build", f"it called sys.exit({error.code!r}){hint}") from None
    finally:
        sys.argv, sys.modules["__main__"] = before


def function_in(place: str, name: str) -> Callable[..., Any]:
    """``place`` is a ``.py`` file or a module's name."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with _as_script(place):
        module = module_from_file(place) if place.lower().endswith(".py") else import_module(place)
    if not callable(getattr(module, name, None)):
        raise BackendError(Status.UNSUPPORTED, "build", f"{place} has no function '{name}'")
    return getattr(module, name)


def call(
    place: str, name: str, use: Callable[[Any], Any] = lambda result: result
) -> tuple[Any, tuple[SourceLine, ...]]:
    """What ``use`` makes of the function's result, and the function's last line."""
    function = function_in(place, name)
    with _as_script(place):
        result, code = use(function()), getattr(function, "__code__", None)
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


def is_the_programs(frame: FrameType) -> bool:
    """Whether it runs the user's own files, and no installed package."""
    return is_own(frame) and not is_installed(frame.f_code.co_filename)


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
