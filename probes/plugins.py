"""The ops and backends that other packages add by their entry points.

The command finds them. A worker is told where they lie, so nothing need be installed in its interpreter.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from probes.api.errors import message_of
from probes.api.wire import ROOT

OPS_GROUP, BACKENDS_GROUP = "optdoctor.probes", "optdoctor.backends"
#: The variable in which a worker finds the backends, as JSON.
VARIABLE = "OPTDOCTOR_BACKENDS"
#: Of entry points that could not be loaded. Whoever reads the catalogue reports them.
MISTAKES: list[str] = []


class Source(NamedTuple):
    """A Python file, or a module and the folder in which its package lies."""

    name: str
    folder: str = ""
    attribute: str = "OPS"

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]


@lru_cache(maxsize=None)
def _is_any_declared() -> bool:
    """importlib.metadata is slow to import beside a cached run, and most stacks have no such package."""
    for folder in filter(os.path.isdir, sys.path):
        with suppress(OSError):
            for name in (name for name in os.listdir(folder) if name.endswith("-info")):
                with suppress(OSError), open(os.path.join(folder, name, "entry_points.txt"), "rb", 0) as file:
                    if b"[optdoctor." in file.read():
                        return True
    return False


@lru_cache(maxsize=None)
def declared(group: str) -> dict[str, Source]:
    """By the entry point's name. Nothing of the packages is imported."""
    if ROOT != "probes" or not _is_any_declared():  # the copy that watches a program runs no cells
        return {}
    from importlib.metadata import entry_points
    from importlib.util import find_spec

    found = {}
    for point in sorted(entry_points(group=group), key=lambda point: point.name):
        if spec := find_spec(point.module.partition(".")[0]):
            place = next(iter(spec.submodule_search_locations or [str(spec.origin)]))
            found[point.name] = Source(point.module, os.path.dirname(place), point.attr or "OPS")
        else:
            MISTAKES.append(f"the entry point '{point.name}' in {group} names {point.module}, which is not installed")
    return found


def backends() -> dict[str, Source]:
    if VARIABLE in os.environ and ROOT == "probes":
        return {name: Source(*fields) for name, fields in json.loads(os.environ[VARIABLE]).items()}
    return declared(BACKENDS_GROUP)


def make_importable(source: Source) -> None:
    """Only that package. The folder around it may be another interpreter's site-packages."""
    from importlib.machinery import PathFinder

    class Finder:
        @staticmethod
        def find_spec(name: str, *_: Any) -> Any:
            return PathFinder.find_spec(name, [source.folder]) if name == source.package else None

    sys.meta_path.insert(0, Finder)


def mistake(error: BaseException, otherwise: str) -> str:
    """With the user's own line that is nearest to it, or else with that place."""
    import traceback

    from probes.runtime import user_code

    ours = os.path.join(os.path.dirname(__file__), "")  # an added backend has our package's name, and lies elsewhere
    lines = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if user_code.is_own(frame) or user_code.package_of(frame) == ROOT
    ]
    lines = [(file, line) for file, line in lines if os.path.isfile(file) and not file.startswith(ours)]
    if isinstance(error, SyntaxError) and os.path.isfile(error.filename or ""):
        file, line = user_code.source_line(str(error.filename), error.lineno or 1)
        return f"{file}:{line}: SyntaxError: {error.msg}"
    place = user_code.source_line(*lines[-1]).place if lines else otherwise
    return f"{place}: {message_of(error)}"


def folder_of(source: Source) -> str:
    return os.path.join(source.folder, *source.name.split("."))


def load_backend(name: str, source: Source) -> Any:
    """Its folder is imported as one of our own, so that all else treats it alike. None after a mistake."""
    from importlib.util import module_from_spec, spec_from_file_location

    from probes.api.backend import Backend

    make_importable(source)
    own_name, file = f"probes.backends.{name}", os.path.join(folder_of(source), "__init__.py")
    try:
        if own_name in sys.modules:
            raise ValueError(f"there is a backend called '{name}' already")
        spec = spec_from_file_location(own_name, file)
        assert spec and spec.loader
        sys.modules[own_name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[own_name])
        backend = import_module(own_name).BACKEND
        if not isinstance(backend, Backend) or backend.name != name:
            raise ValueError(f"BACKEND must be a Backend whose name is '{name}', as its entry point's is")
        needed = ("title", "module", "distributions", "dtypes", "op_forms", "opens")
        if lacking := [field for field in needed if not hasattr(backend, field)]:
            raise ValueError(f"BACKEND has no '{lacking[0]}'")
    except Exception as error:
        MISTAKES.append(mistake(error, file))
        return None
    return backend
