"""JSON and JSON Lines, in the shapes that libraries write tables in."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, TextIO

from doctor import files
from doctor.models.items.table import HEAD_ROWS, Table, library, numbered
from doctor.wording import size, some
from matrix.errors import UsageError

#: A larger document is not held in memory at once.
_LARGE = 16 << 20
_LONGEST_LINE = 1 << 24


def _flat(record: Any) -> Mapping[str, Any]:
    """By column. An object inside it gives columns of its own, unless it stands for a file."""
    if isinstance(record, list | tuple):
        return dict(zip(numbered(len(record)), record, strict=True))
    if not isinstance(record, Mapping):
        return {"text": record}
    found = record
    for name, value in record.items():
        if isinstance(value, dict) and "path" not in value:
            inner = {f"{name}.{key}": part for key, part in value.items()}
            found = {**{key: part for key, part in found.items() if key != name}, **inner}
    return found


def table_of(records: Callable[[], Iterable[Any]], are_surely_pairs: bool = False) -> Table:
    first = list(islice(records(), HEAD_ROWS))
    head = list(map(_flat, first))
    columns = list(dict.fromkeys(name for record in head for name in record))
    are_two_texts = all(isinstance(one, list | tuple) and list(map(type, one)) == [str, str] for one in first)
    # A second column of single words may as well hold labels.
    are_pairs = first and are_two_texts and (are_surely_pairs or any(" " in second for _, second in first))
    names = ["text1", "text2"] if are_pairs else list(map(str, columns))

    def rows(positions: Sequence[int]) -> Iterator[Sequence[Any]]:
        wanted = [columns[position] for position in positions]
        return (list(map(_flat(record).get, wanted)) for record in records())

    return Table(names, [list(map(record.get, columns)) for record in head], rows)


def _lines(path: str) -> Iterator[Any]:
    with files.open_text(path) as file:
        for number, line in enumerate(file, 1):
            if text := line.strip().lstrip("\ufeff"):
                try:
                    yield json.loads(text)
                except (ValueError, RecursionError) as error:
                    why = getattr(error, "msg", "it is nested too deeply")
                    raise UsageError(f"cannot read {path}: line {number} is not JSON ({why}).") from None


def is_json_lines(path: str) -> bool:
    """Its first line is a whole value, and more follows."""
    with files.open_text(path) as file:
        lines = list(islice(filter(str.strip, iter(lambda: file.readline(_LONGEST_LINE), "")), 2))
    try:
        return len(lines) == 2 and isinstance(json.loads(lines[0]), dict | list | str)
    except (ValueError, RecursionError):
        return False


def _in_object(document: dict[str, Any], path: str) -> list[Any]:
    """Rows under a key, columns side by side, pandas' other orientations, or just one row."""
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    of_records = [name for name, value in lists.items() if isinstance(value[0], dict)]
    if len(of_records) > 1:
        raise UsageError(f"{path} holds several tables: {some(of_records)}. Save the one to use by itself.")
    if of_records:
        return lists[of_records[0]]
    if lists and len({len(value) for value in lists.values()}) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if len(lists) > 1:
        raise UsageError(f"the lists in {path} differ in length, so they are no columns: {some(lists)}.")
    if values and all(isinstance(value, dict) for value in values):
        is_by_column = len(values[0]) > len(values) or all(key.isdigit() for key in values[0])
        is_by_column &= not all(key.isdigit() for key in document)
        return [{name: document[name].get(row) for name in document} for row in values[0]] if is_by_column else values
    return values if all(key.isdigit() for key in document) else [document]


class _Utf8Stream(NamedTuple):
    """A text file, for a reader that takes bytes."""

    file: TextIO

    def read(self, size: int) -> bytes:
        return self.file.read(size // 4).encode()


def _streamed(path: str) -> Iterator[Any]:
    ijson = library("ijson", f"{path} is over {size(_LARGE)} of JSON, and reading it")
    with files.open_text(path) as file:
        stream = _Utf8Stream(file)
        try:
            events = ijson.parse(stream, use_float=True)
            starts = (where for where, event, _ in islice(events, 10_000) if event == "start_array")
            if (prefix := next((where for where in starts if "." not in where), None)) not in (
                "",
                "data",
                "rows",
                "records",
                "items",
                "examples",
            ):
                raise UsageError(f"{path} is over {size(_LARGE)}, and no plain list of rows. Save it as JSON Lines.")
            file.seek(0)
            yield from ijson.items(stream, f"{prefix}.item".lstrip("."), use_float=True)
        except ijson.JSONError as error:
            raise UsageError(f"cannot read {path}: it is not JSON ({str(error).splitlines()[0]}).") from None


def read_json(path: str) -> Table:
    if is_json_lines(path):
        return table_of(lambda: _lines(path))
    if os.path.getsize(path) > _LARGE:
        return table_of(lambda: _streamed(path))
    try:
        document = json.loads(files.read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: it is not JSON ({error}).") from None
    is_one_line = isinstance(document, dict) and not path.lower().endswith(".json")
    records = _in_object(document, path) if isinstance(document, dict) and not is_one_line else document
    return table_of(lambda: records if isinstance(records, list) else [records])
