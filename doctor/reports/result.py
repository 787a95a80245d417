"""What the calls give back or raise, as a terminal and a notebook show it."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from doctor.report import Finding, Report, Severity

if TYPE_CHECKING:
    from doctor.reports.text import Line

_COLUMNS = 110
_STYLES = {
    "bold": "font-weight:bold",
    "dim": "opacity:.7",
    "red": "color:#d33",
    "green": "color:#2a2",
    "yellow": "color:#b80",
    "cyan": "color:#09a",
}


def _span(text: str, style: str) -> str:
    from html import escape

    from doctor.reports.text import printable

    rules = ";".join(_STYLES[word] for word in style.split() if word in _STYLES)
    return f'<span style="{rules}">{escape(printable(text))}</span>'


class Result(Report):
    """What a check found. It is true, and ``ok``, if there is no error and no warning."""

    def __bool__(self) -> bool:
        return self.ok

    def require(self) -> None:
        """Raise ``Incompatible`` unless it is ok."""
        if not self.ok:
            raise Incompatible(self)

    def _lines(self, columns: int) -> Iterable[Line]:
        from doctor.reports import terminal

        return terminal.lines(self.document(), columns)

    def __repr__(self) -> str:
        """Only characters that standard output can take."""
        from doctor.reports import text
        from probes.api.errors import plain

        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        with io.TextIOWrapper(io.BytesIO(), encoding, "backslashreplace", newline="\n") as stream:
            text.write(self._lines(text.width()), stream)
            stream.seek(0)
            return plain(stream.read())

    def _repr_html_(self) -> str:
        rows = ("".join(_span(*piece) for piece in line) for line in self._lines(_COLUMNS))
        return '<pre style="white-space:pre-wrap">' + "\n".join(rows) + "</pre>"


def judged(command: str, good: str, bad: str, findings: Sequence[Finding], notes: Iterable[str] = ()) -> Result:
    """With the verdict that its findings call for."""
    ok = all(finding.severity == Severity.INFO for finding in findings)
    return Result(
        command, ok, good if ok else bad, findings=list(findings), details={"notes": list(filter(None, notes))}
    )


class Incompatible(RuntimeError):
    """What was asked for does not work here. ``cause`` and ``fix`` are those of all its ``findings``."""

    __module__ = "doctor"

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result
        self.findings = list(result.findings)
        self.cause = "\n".join(finding.cause for finding in self.findings)
        self.fix = "\n".join(finding.to_json()["fix"] for finding in self.findings)

    def __str__(self) -> str:
        return repr(self.result).partition(" ")[2]  # without the mark
