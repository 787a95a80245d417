"""The matrix as a grid of marks in a terminal."""

from collections.abc import Iterator

from doctor.reports import Document, summary
from doctor.reports.summary import MARKS, Block
from doctor.reports.text import Line, paragraph
from doctor.wording import SHORT, gist
from probes.api.outcome import FAILURES, Status

_COLUMN = 5
_MOST_DETAILS = 20


def _span(block: Block) -> int:
    return max(len(block.dtypes) * _COLUMN, len(block.title) + 1) + 1


def _side_by_side(blocks: list[Block], room: int) -> Iterator[list[Block]]:
    row: list[Block] = []
    for block in blocks:
        if row and sum(map(_span, [*row, block])) > room:
            yield row
            row = []
        row.append(block)
    if row:
        yield row


def _marks(block: Block, op: str) -> Line:
    cells = [block.cells.get((op, dtype)) for dtype in block.dtypes]
    marks = [MARKS[cell["status"]] if cell else ("", "") for cell in cells]
    padding = " " * (_span(block) - _COLUMN * len(marks))
    return [*((f" {mark}".ljust(_COLUMN), style) for mark, style in marks), (padding, "")]


def _statuses(blocks: list[Block]) -> set[str]:
    return {cell["status"] for block in blocks for cell in block.cells.values()}


def _details(document: Document, columns: int) -> Iterator[Line]:
    failed = [cell for cell in document["cells"] if cell["status"] in FAILURES]
    for cell in failed if len(failed) <= _MOST_DETAILS else ():
        mark, style = MARKS[cell["status"]]
        yield [(f"{mark} ", style), (f"{cell['id']} {cell.get('stack', '')}", "bold")]
        yield from paragraph([("  ", "")], gist(cell["message"], 300), columns)
        yield from paragraph([("  Fallback: ", "green")], summary.fallback_text(cell) or "none found", columns)
    if len(failed) > _MOST_DETAILS:
        hint = "For each cell's message and fallback, narrow this with --op, or add --report matrix.html."
        yield from paragraph([], hint, columns, "dim")


def lines(document: Document, columns: int) -> Iterator[Line]:
    blocks = [block for block in summary.blocks(document) if _statuses([block]) != {Status.UNAVAILABLE}]
    margin = max(map(len, summary.ops_of(blocks)), default=0) + 2
    for row in _side_by_side(blocks, columns - margin):
        yield [(" " * margin, ""), *((block.title.ljust(_span(block)), "bold") for block in row)]
        heads = ("".join(SHORT[dtype].ljust(_COLUMN) for dtype in block.dtypes).ljust(_span(block)) for block in row)
        yield [(" " * margin + "".join(heads), "dim")]
        for op in summary.ops_of(row):
            yield [(op.ljust(margin), ""), *(piece for block in row for piece in _marks(block, op))]
        yield []
    if seen := _statuses(blocks):
        legend = [((mark, style), (f" {status}  ", "dim")) for status, (mark, style) in MARKS.items() if status in seen]
        yield [piece for entry in legend for piece in entry]
    yield from _details(document, columns)


def of_models(document: Document) -> Iterator[Line]:
    """A row for each of a project's models and their paths, and a column for each stack."""
    head, rows = summary.models_by_stack(document)
    widths = [max(map(len, column)) + 2 for column in zip(head, *rows, strict=True)]
    for row in [head, *rows, []] if rows else ():
        yield [(text.ljust(width), "") for text, width in zip(row, widths, strict=False)]
