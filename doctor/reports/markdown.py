"""The report as Markdown, for an issue or a job summary."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from doctor.reports import Document, candidates, summary
from doctor.reports.summary import MARKS
from doctor.reports.text import printable
from doctor.wording import SHORT, gist, some
from probes.api.outcome import FAILURES

#: A GitHub issue holds 65,536 characters, so long tables are cut.
_MOST_ROWS = 80
_SPECIAL = re.compile(r"[\\`*\[\]|~!#$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;"})


def _text(value: object) -> str:
    """On one line, and inert: no markup, no HTML, and nobody is mentioned."""
    return _SPECIAL.sub(r"\\\g<0>", printable(" ".join(str(value).split()))).translate(_ENTITIES)


def _fenced(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}\n{printable(code)}\n{fence}"


def _table(head: Sequence[str], rows: Iterable[Sequence[object]], most: int = _MOST_ROWS) -> Iterator[str]:
    body = ["| " + " | ".join(_text(value) for value in row) + " |" for row in rows]
    if body:
        yield "\n".join(["| " + " | ".join(map(_text, head)) + " |", "|" + "---|" * len(head), *body[:most]])
    if body[most:]:
        yield f"And {len(body) - most:,} more, which the JSON and HTML reports have."


def _folded(title: str, parts: Iterable[str]) -> Iterator[str]:
    if content := list(parts):
        yield from (f"<details><summary>{title}</summary>", *content, "</details>")


def _findings(document: Document) -> Iterator[str]:
    for finding in document["findings"]:
        yield f"### {finding['severity'].capitalize()}: {_text(finding['title'])}"
        if lines := summary.lines_of(finding):
            yield f"**At:** {_text(lines)}"
        if finding["log"]:
            yield _fenced("\n".join(f"Line {quote['line']}: {quote['text']}" for quote in finding["log"]))
        yield from map(_text, finding["cause"].splitlines())
        if finding["nodes"]:
            yield f"**Nodes:** {_text(some(finding['nodes'], 50))}"
        yield f"**Fix:** {_text(summary.advice_of(finding))}"
        if finding["command"]:
            yield _fenced(finding["command"])


def _grid(document: Document) -> Iterator[str]:
    """A column for each backend, device and stack; in it, a mark for each dtype."""
    blocks = summary.blocks(document)
    head = ["op", *(f"{block.title} ({' '.join(SHORT[dtype] for dtype in block.dtypes)})" for block in blocks)]

    def marks(block: summary.Block, op: str) -> str:
        cells = [block.cells.get((op, dtype)) for dtype in block.dtypes]
        return " ".join(MARKS[cell["status"]][0] if cell else "." for cell in cells) if any(cells) else ""

    ops = summary.ops_of(blocks)
    yield from _table(head, ([op, *(marks(block, op) for block in blocks)] for op in ops), len(ops))
    if ops:
        yield _text(", ".join([*(f"{mark} {status}" for status, (mark, _) in MARKS.items()), ". no such cell"]))


def _change_row(change: dict[str, Any]) -> tuple[str, ...]:
    return (
        change["id"],
        change["kind"],
        change["old"] or "not run",
        change["new"] or "not run",
        summary.change_message(change),
    )


def _failure_row(cell: dict[str, Any]) -> tuple[str, ...]:
    name = f"{cell['id']} {cell.get('stack', '')}"
    return name, cell["status"], gist(cell["message"], 160), summary.fallback_text(cell)


def _parts(document: Document) -> Iterator[str]:
    headline, *parts = document["verdict"].split("\n")
    yield f"## {'✓' if document['ok'] else '✗'} {_text(headline)}"
    yield from map(_text, filter(None, [*parts, *document.get("notes", ()), summary.cache_note(document)]))
    if code := (document["chosen"] or {}).get("code"):
        yield _fenced(code)
    for stack, environment in summary.environments(document).items():
        packages = ", ".join(f"{name} {version}" for name, version in environment["packages"].items())
        yield _text(f"{stack} {summary.machine_line(environment)}. {packages}")
    versions = document.get("versions", {}).items()
    rows = [(name, pair["old"] or "absent", pair["new"] or "absent") for name, pair in versions]
    yield from _table(("package", "old", "new"), rows)
    changes = map(_change_row, document.get("changes", ()))
    yield from _table(("what", "change", "old", "new", "message"), changes)
    yield from _table(
        ("repair", "nodes"),
        ((repair["summary"], some(summary.places_of(repair), 20)) for repair in document.get("repairs", ())),
    )
    yield from _table(("release", "status", "build"), summary.history(document))
    yield from _findings(document)
    yield from _table(*candidates.table(document))
    yield from _folded("The matrix", _grid(document))
    failed = [_failure_row(cell) for cell in document["cells"] if cell["status"] in FAILURES]
    yield from _folded("Cells that fail", _table(("cell", "status", "message", "fallback"), failed))


def render(document: Document) -> str:
    return "\n\n".join(_parts(document)) + "\n"
