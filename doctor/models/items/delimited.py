"""CSV and TSV, with any usual separator, and perhaps a title above the header."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from doctor import files
from doctor.models.items.columns import is_usual, plain_name
from doctor.models.items.table import HEAD_ROWS, Table, numbered
from matrix.errors import UsageError
from probes.tasks.labels import number_in

_SEPARATORS = (",", "\t", ";", "|")
#: A table that was copied from a page may end in the fence of a code block.
_BLANK = " \t\n\xa0`\x1a"
_MOST_TITLE_ROWS = 20
_LONGEST_CELL = 1 << 24
_LONGEST_NAME = 60


class _Dialect(NamedTuple):
    separator: str
    #: Many TSV files know no quoting, so that a quote in them is a character like any other.
    has_quoting: bool = True


class _Layout(NamedTuple):
    dialect: _Dialect
    #: The first rows that are not blank, and the position of the header among them.
    rows: list[list[str]]
    header: int
    usual_names: int

    @property
    def width(self) -> int:
        return len(self.rows[self.header])

    @property
    def is_regular(self) -> bool:
        return all(len(row) == self.width for row in self.rows[self.header :])


def _rows(path: str, dialect: _Dialect) -> Iterator[tuple[int, list[str]]]:
    """Each that is not blank, with the line at which it begins."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    quoting: Any = csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE
    with files.open_text(path) as file:
        reader = csv.reader(file, delimiter=dialect.separator, quoting=quoting, skipinitialspace=True, strict=True)
        line = 1
        try:
            for row in reader:
                if "".join(row).strip(_BLANK):
                    yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            why = "a quote is not closed, or one inside a text is not doubled" if "NUL" not in str(error) else error
            raise UsageError(f"cannot read {path} from line {line}: {why}.") from None


def _first_rows(path: str, dialect: _Dialect) -> list[list[str]]:
    """As far as they can be read. Reading them all will name the line."""
    found = []
    with closing(_rows(path, dialect)) as rows:  # type: ignore[type-var]
        try:
            for _, row in islice(rows, HEAD_ROWS):
                found.append(row)
        except UsageError:
            pass
    return found


def _dialect(path: str, separator: str) -> _Dialect:
    if separator in "\t|":
        try:
            deque(_rows(path, _Dialect(separator)), maxlen=0)
        except UsageError:
            return _Dialect(separator, has_quoting=False)
    return _Dialect(separator)


def _layout(path: str, dialect: _Dialect, named: Sequence[str]) -> _Layout:
    rows, names = _first_rows(path, dialect), set(map(plain_name, named))

    def usual_names(number: int) -> int:
        """A cell that comes again further down is a label's value, unless the whole row does."""
        row, below = rows[number], [other for other in rows[number + 1 :] if other != rows[number]]
        found = [position for position, cell in enumerate(row) if is_usual(cell) or plain_name(cell) in names]
        is_short = all(len(cell) <= _LONGEST_NAME for cell in row)
        return is_short * sum(all(other[at : at + 1] != [row[at]] for other in below) for at in found)

    def filled(number: int) -> int:
        return min(sum(map(bool, rows[number])), 2)

    candidates = range(min(len(rows), _MOST_TITLE_ROWS))
    usual_width = sorted(map(len, rows))[len(rows) // 2] if rows else 0
    first_full = next((one for one in candidates if len(rows[one]) >= usual_width and filled(one) > 1), 0)
    header = max(candidates, key=lambda one: (usual_names(one), filled(one), -one), default=0)
    header = header if rows and usual_names(header) else first_full
    return _Layout(dialect, rows or [[]], header, usual_names(header) if rows else 0)


def _stands_over_numbers(layout: _Layout) -> bool:
    """A word over a column of numbers is its name."""
    columns = zip(*layout.rows[layout.header :], strict=False)
    return any(
        number_in(name) is None and cells and all(number_in(cell) is not None for cell in cells)
        for name, *cells in columns
    )


def read_delimited(path: str, named: Sequence[str], is_surely_table: bool) -> Table | None:
    """``named`` are the columns that the user named. None for a file of plain lines."""
    separators = sorted(_SEPARATORS, key=lambda one: one != "\t" or not path.lower().endswith((".tsv", ".tab")))
    dialects = [_Dialect(one) for one in separators] + [_Dialect(one, has_quoting=False) for one in "\t|"]
    layouts = [_layout(path, dialect, named) for dialect in dialects]
    layout = max(layouts, key=lambda one: (one.usual_names, one.width > 1 and one.is_regular, one.is_regular))
    has_rows_of_cells = layout.width > 1 and layout.is_regular and len(layout.rows) > layout.header + 1
    is_tabbed = has_rows_of_cells and layout.dialect.separator == "\t"
    if not (is_surely_table or named or is_tabbed or layout.usual_names >= (1 if has_rows_of_cells else 2)):
        return None
    if (dialect := _dialect(path, layout.dialect.separator)) != layout.dialect:
        layout = _layout(path, dialect, named)
    header, width = layout.rows[layout.header], layout.width
    has_header = bool(layout.usual_names) or _stands_over_numbers(layout)
    is_headless = not has_header and bool(named) and all(name.isdigit() for name in named)
    skipped = layout.header + (not is_headless)

    def rows(positions: Sequence[int]) -> Iterator[Sequence[str]]:
        for line, row in islice(_rows(path, dialect), skipped, None):
            if len(row) != width:
                if width == 1:  # with one column, nothing made its writer quote a separator
                    row = [dialect.separator.join(row)]
                elif any(row[width:]):
                    raise UsageError(
                        f"cannot read {path}: line {line} has {len(row)} cells, and the header has {width}. "
                        f"A text with a {dialect.separator!r} in it needs quotes around it."
                    )
                row = (row + [""] * width)[:width]
            if is_headless or row != header:  # files that were joined have it again
                yield [row[position] for position in positions]

    columns = numbered(width) if is_headless else [name.strip() for name in header]
    return Table(columns, layout.rows[skipped:], rows, has_header or is_headless)
