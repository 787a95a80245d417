"""Show a report's document. A format is a module here with ``render(document) -> str``."""

import os
import sys
from importlib import import_module
from typing import Any

from doctor import files
from matrix.errors import UsageError

Document = dict[str, Any]
FORMATS = {".json": "stored", ".md": "markdown", ".html": "html", ".htm": "html", ".xml": "junit"}


def _render(document: Document, form: str) -> str:
    return str(import_module(f"{__name__}.{form}").render(document))


def _format_of(path: str) -> str:
    extension = os.path.splitext(path)[1].lower()
    if extension not in FORMATS:
        raise UsageError(f"cannot write the report {path}: its name must end in .json, .md, .html or .xml")
    return FORMATS[extension]


def ensure_savable(path: str, inputs: tuple[str, ...] = ()) -> None:
    files.ensure_writable(path, inputs)
    _format_of(path)


def save(document: Document, path: str) -> None:
    files.write_text(path, _render(document, _format_of(path)))


def show(document: Document, as_json: bool, verbose: bool = False) -> None:
    if as_json:
        sys.stdout.write(_render(document, "stored"))
    else:
        from doctor.reports import terminal, text

        text.write(terminal.lines({**document, "verbose": verbose}, text.width()), sys.stdout)
