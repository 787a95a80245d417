"""CSV and TSV, with any usual separator, and perhaps a title above the header."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import dropwhile, islice
from typing import Any, NamedTuple

from doctor import files
from doctor.models.items.columns import LONGEST_NAME, is_usual, plain_name
from doctor.models.items.table import HEAD_ROWS, Table, numbered
from matrix.errors import UsageError
from probes.tasks.labels import number_in

_SEPARATORS, _UNQUOTED_SEPARATORS = (",", "\t", ";", "|"), ("\t", "|")
#: A table that was copied from a page may have a rule under its header, or end in a fence.
_BLANK = " \t\n\xa0`-:\x1a"
_MOST_TITLE_ROWS, _ENOUGH_ROWS = 20, 5
_LONGEST_CELL, _HEAD_CHARACTERS = 1 << 24, 1 << 22


class _Dialect(NamedTuple):
    separator: str
    #: Many TSV files know no quoting, so that a quote in them is a character like any other.
    has_quoting: bool = True
    #: A backslash stands before each quote or separator in a text, as Spark and MySQL write them.
    has_escapes: bool = False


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
        options = {"quoting": quoting, "escapechar": "\\" if dialect.has_escapes else None}
        reader = csv.reader(file, delimiter=dialect.separator, skipinitialspace=True, strict=True, **options)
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


def _has_escapes(path: str, separator: str) -> bool:
    """Backslashes stand only where an escape would, and with escapes all the rows under a title are as wide.

    Folders' names that end in one would join two cells, and a text of code has them before other characters too.
    """
    with files.open_text(path) as file:
        escaped = set(re.findall(r"\\(.)", file.read(_HEAD_CHARACTERS)))
    if escaped.isdisjoint(('"', separator)) or not escaped <= {'"', "\\", separator}:
        return False
    try:
        widths = [len(row) for _, row in _rows(path, _Dialect(separator, has_escapes=True))]
    except UsageError:
        return False
    return set(dropwhile(lambda width: width == 1 < widths[-1], widths)) == {widths[-1]}


def _dialect(path: str, separator: str) -> _Dialect:
    """A stray quote leaves a cell open, or makes one cell of several whole rows."""
    if _has_escapes(path, separator):
        return _Dialect(separator, has_escapes=True)
    if separator not in _UNQUOTED_SEPARATORS:
        return _Dialect(separator)
    quoted, unquoted = _Dialect(separator), _Dialect(separator, has_quoting=False)
    try:
        spans_rows = any(separator in cell and "\n" in cell for _, row in _rows(path, quoted) for cell in row)
    except UsageError:
        return unquoted
    return unquoted if spans_rows and len({len(row) for _, row in _rows(path, unquoted)}) == 1 else quoted


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _usual_names(rows: Sequence[list[str]], named: Sequence[str]) -> int:
    """In the first of these rows. A cell that comes again further down is a label's value, unless the row does."""
    row, names = rows[0], set(map(plain_name, named))
    if any(len(cell) > LONGEST_NAME for cell in row):
        return 0
    below = [other for other in rows[1:] if other != row]
    usual = [position for position, cell in enumerate(row) if is_usual(cell) or plain_name(cell) in names]
    return sum(all(other[position : position + 1] != [row[position]] for other in below) for position in usual)


def _is_title(rows: Sequence[list[str]], named: Sequence[str]) -> bool:
    """The first of these rows is one cell above a wider table, or above the name of a single column."""
    if len(rows) < 3 or _filled(rows[0]) != 1 or not rows[0][0]:
        return False
    wide = list(dropwhile(lambda row: _filled(row) == 1, rows))
    if len(wide) > 1 and len({len(row) for row in wide}) == 1:
        return True
    return len(rows[1]) == 1 and _usual_names(rows[1:], named) == 1


def _layout(path: str, dialect: _Dialect, named: Sequence[str]) -> _Layout:
    """One usual name may be an item's, so only a row with several is a header whatever stands above it."""
    rows = _first_rows(path, dialect) or [[]]
    candidates = range(min(len(rows), _MOST_TITLE_ROWS))
    below_titles = next((number for number in candidates if not _is_title(rows[number:], named)), 0)
    header = next((number for number in candidates if _usual_names(rows[number:], named) > 1), below_titles)
    if rows[header + 1 :] and rows[header + 1] != rows[header] and _usual_names(rows[header + 1 :], named) > 1:
        header += 1  # a title of several cells
    return _Layout(dialect, rows, header, _usual_names(rows[header:], named))


def _stands_out(layout: _Layout) -> bool:
    """A word over a column of numbers, or over one of whole sentences, is its name."""

    def is_named(name: str, cells: Sequence[str]) -> bool:
        over_numbers = all(number_in(cell) is not None for cell in cells)
        over_sentences = len(cells) >= _ENOUGH_ROWS and name.isidentifier() and all(" " in cell for cell in cells)
        return bool(cells) and number_in(name) is None and (over_numbers or over_sentences)

    columns = zip(*layout.rows[layout.header :], strict=False)
    return any(is_named(name, cells) for name, *cells in columns)


def _likelihood(layout: _Layout) -> tuple[bool, bool, int, bool]:
    """With the wrong separator, a title may pass for the name of a single column."""
    return layout.usual_names > 1, layout.width > 1 and layout.is_regular, layout.usual_names, layout.is_regular


def _is_table(layout: _Layout) -> bool:
    """For a file whose name does not say so. Lines of prose have commas too."""
    header = layout.rows[layout.header]
    if layout.usual_names > 1:
        return layout.header == 0 or layout.is_regular
    has_rows_of_cells = layout.width > 1 and layout.is_regular and len(layout.rows) > layout.header + 1
    has_plain_header = layout.usual_names == 1 and layout.header == 0 and not any(" " in name for name in header)
    below = list(zip(*layout.rows[layout.header + 1 :], strict=False))
    has_numbers = any(len(cells) >= _ENOUGH_ROWS and None not in map(number_in, cells) for cells in below)
    return has_rows_of_cells and (has_plain_header or has_numbers or layout.dialect.separator == "\t")


def read_delimited(path: str, named: Sequence[str], is_surely_table: bool) -> Table | None:
    """``named`` are the columns that the user named. None for a file of plain lines."""
    separators = ["\t", *_SEPARATORS] if path.lower().endswith((".tsv", ".tab")) else _SEPARATORS
    dialects = [*map(_Dialect, separators), *(_Dialect(one, has_quoting=False) for one in _UNQUOTED_SEPARATORS)]
    dialects += [_Dialect(separator, has_escapes=True) for separator in separators]
    layouts = [_layout(path, dialect, named) for dialect in dialects]
    layout = max(layouts, key=_likelihood)
    if not (is_surely_table or named or _is_table(layout)):
        return None
    if (dialect := _dialect(path, layout.dialect.separator)) != layout.dialect:
        layout = _layout(path, dialect, named)
    header, width = layout.rows[layout.header], layout.width
    has_header = bool(layout.usual_names) or _stands_out(layout)
    is_headless = not has_header and bool(named) and all(name.isdigit() for name in named)
    skipped = layout.header if is_headless else layout.header + 1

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
