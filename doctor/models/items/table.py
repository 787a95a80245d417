"""A table, whatever kind of file it is in."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from doctor.wording import typed
from matrix.errors import UsageError

#: So many rows show what a table's columns hold.
HEAD_ROWS = 200


class Table(NamedTuple):
    columns: Sequence[str]
    #: The first rows, with every column.
    head: Sequence[Sequence[Any]]
    #: Goes through the file, and gives each row's cells in the columns at these positions.
    rows: Callable[[Sequence[int]], Iterator[Sequence[Any]]]
    #: False if the row that names the columns may as well be an item.
    has_header: bool = True
    #: By column: what the file says that its numbers stand for.
    class_names: Mapping[str, Sequence[str]] = {}


def numbered(width: int) -> list[str]:
    """The names of columns that have none."""
    return [str(number) for number in range(1, width + 1)]


def library(module: str, purpose: str) -> Any:
    """One of the ``data`` extra."""
    try:
        return import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise UsageError(
            f"{purpose} needs {package}. Add it with: {typed(sys.executable)} -m pip install {package}"
        ) from None
