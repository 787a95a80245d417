"""Styled lines for a terminal, or plain ones for a pipe. Text never passes through a markup parser."""

import os
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import TextIO

from doctor.pipes import unread

#: Pieces of text, each with a Rich style.
Line = list[tuple[str, str]]

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
_ASCII = str.maketrans({"✓": "+", "✗": "x", "•": "*", "·": ".", "±": "~", "→": "->"})
_WIDEST = 120
#: A paragraph is never wrapped to fewer columns.
LEAST_ROOM = 20


def printable(text: str) -> str:
    """Show control characters as escapes, so that a node's name cannot steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def tell(stream: TextIO | None, line: str) -> None:
    """A line of progress, if anyone wants those."""
    if stream:
        with unread(stream):
            print(printable(line.replace("→", "->")), file=stream, flush=True)


def width() -> int:
    try:
        return min(int(os.environ.get("COLUMNS") or os.get_terminal_size().columns) or 80, _WIDEST)
    except (OSError, ValueError):
        return 100


def _wrapped(text: str, room: int) -> list[str]:
    return [text] if len(text) <= room else textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)


def paragraph(lead: Line, text: str, columns: int, style: str = "") -> Iterator[Line]:
    """``lead``, then the text, wrapped to hang under its own start."""
    indent = sum(len(piece) for piece, _ in lead)
    room = max(columns - indent, LEAST_ROOM)
    rows = [row for part in text.split("\n") for row in _wrapped(part, room)]
    for number, row in enumerate(rows):
        yield [*(lead if number == 0 else [(" " * indent, "")]), (row, style)]


def write(lines: Iterable[Line], stream: TextIO) -> None:
    fancy = (stream.encoding or "").lower().startswith("utf")
    safe = [[(printable(text if fancy else text.translate(_ASCII)), style) for text, style in line] for line in lines]
    if os.environ.get("NO_COLOR") or not (stream.isatty() or os.environ.get("FORCE_COLOR")):
        stream.write("".join("".join(text for text, _ in line).rstrip() + "\n" for line in safe))
        return
    from rich.console import Console
    from rich.text import Text

    # Lines are wrapped already, and commands must stay whole to be copied.
    Console(file=stream).print(Text("\n").join(Text.assemble(*line) for line in safe), soft_wrap=True)


def plain(line: Line) -> str:
    return printable("".join(piece for piece, _ in line)).rstrip()
