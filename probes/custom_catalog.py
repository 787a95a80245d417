"""Try the ops that a user added, before any backend can be blamed for a mistake in them, and describe them."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from probes import dtypes
from probes.api.errors import refusal
from probes.case import Case
from probes.catalog import op_entry
from probes.onnx_graph.expression import build
from probes.ops import custom
from probes.ops.record import Op
from probes.plugins import Source, mistake
from probes.runtime.user_code import is_installed

FAMILY = "custom"


class Described(NamedTuple):
    entries: dict[str, dict[str, Any]]
    #: All of the user's that was imported or read for them.
    files: list[str]


def _ensure_sound(op: Op) -> None:
    try:
        for dtype in op.dtypes:
            with np.errstate(all="ignore"):
                outputs = (case := Case(op, dtype)).expected
            if not all(np.isfinite(output).all() for output in outputs):
                raise ValueError(f"the reference of {op.name} gives NaN or infinity for its inputs in {dtype}")
            if not any(output.size for output in outputs):
                raise ValueError(f"the reference of {op.name} gives no values to compare")
            if op.onnx:
                build(case)
    except Exception as error:
        raise refusal(mistake(error, op.place)) from None


def _entry(op: Op) -> dict[str, Any]:
    _ensure_sound(op)
    assert op.origin
    has_gradient = any(Case(op, dtype).differentiated for dtype in op.dtypes if dtype in dtypes.FLOATS)
    return {**op_entry(op, FAMILY), "has_gradient": has_gradient, "where": list(op.origin.where)}


def _is_users(file: str, source: Source) -> bool:
    """Installed packages are in the stack's own key, all but the one that the ops come from."""
    if source.folder and file.startswith(os.path.join(source.folder, source.package)):
        return True
    others = os.path.dirname(os.__file__), os.path.dirname(__file__), "/proc", "/sys", "/dev"
    return not (is_installed(file) or file.startswith(tuple(os.path.join(folder, "") for folder in others)))


def _importable_files(file: str, folders: Sequence[str]) -> Iterator[str]:
    """Where each module that it imports would lie, also one that it imports only inside a function."""
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for folder, alias in product([str(Path(file).parents[level - 1])] if level else folders, node.names):
                parts = f"{module}.{alias.name}".strip(".").split(".")
                for stem in (os.path.join(folder, *parts[: end + 1]) for end in range(len(parts))):
                    yield from (f"{stem}.py", os.path.join(stem, "__init__.py"))


def _with_later_imports(files: set[str], source: Source) -> set[str]:
    found, unread = set(files), [file for file in files if file.endswith(".py")]
    while unread:
        with suppress(SyntaxError, IndexError):  # it may be for another Python, and never be imported
            for file in map(os.path.abspath, _importable_files(unread.pop(), [*sys.path, source.folder])):
                if file not in found and os.path.isfile(file) and _is_users(file, source):
                    found.add(file)
                    unread.append(file)
    return found


def describe(source: Source) -> Described:
    """For a process of its own, since the hook that notes the files stays."""
    opened: list[Any] = []

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            opened.append(arguments[0])

    sys.addaudithook(note)
    entries = {name: _entry(op) for name, op in custom.load(source).items()}
    imported = [vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    paths = {os.path.abspath(path) for path in (*opened, *imported) if isinstance(path, str)}
    files = (path for path in paths if os.path.isfile(path) and not path.endswith(".pyc"))
    own = {file for file in files if _is_users(file, source)}
    return Described(entries, sorted(_with_later_imports(own, source)))
