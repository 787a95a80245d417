"""Items from the rows of a table, or from the lines of a text file."""

import ast
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from doctor import files
from doctor.file_types import not_a_table
from doctor.models.items import records
from doctor.models.items.columns import Wanted, choose_columns
from doctor.models.items.delimited import read_delimited
from doctor.models.items.parquet import read_parquet
from doctor.models.items.sampling import Item, Items, Value, draw
from doctor.models.items.table import Table
from doctor.wording import count
from matrix.errors import UsageError
from probes.tasks.labels import label_text

_JSON, _DELIMITED = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".tab", ".psv")
TABLE_ENDINGS = (*_JSON, *_DELIMITED, ".parquet")


def _is_parquet(path: str) -> bool:
    return files.read_bytes(path, 4) == b"PAR1"


def refuse_other_kinds(path: str) -> None:
    """Than a table or a text."""
    if not _is_parquet(path):
        _first_text(path)


def _first_text(path: str) -> str:
    if why := not_a_table(files.read_bytes(path, 1024)):
        raise UsageError(f"cannot use {path}: {why}.")
    with files.open_text(path) as file:
        text = file.read(1024).lstrip()
    if "\0" in text or path.lower().endswith(".parquet"):
        why = "it has NUL bytes" if "\0" in text else "it does not begin as Parquet does"
        raise UsageError(f"{path} is neither an .npz file, nor a table, nor text: {why}.")
    if not text:
        raise UsageError(f"{path} gives no inputs: it is empty.")
    return text


def open_table(path: str, wanted: Wanted) -> Table | None:
    """By what it holds, since names mislead. None for a file of plain lines."""
    if _is_parquet(path):
        return read_parquet(path)
    text, name = _first_text(path), path.lower()
    opens_json = "".join(text.split()).startswith(('{"', '[{"', '[["')) or re.match(r'\[\s*"[^"]*"\s*,\s*"', text)
    if (name.endswith(_JSON) and text[0] in '{["') or opens_json:
        return records.read_json(path)
    if name.endswith(_JSON):
        raise UsageError(f"cannot read {path}: it is not JSON, as it begins with {text.splitlines()[0][:40]!r}.")
    named = [name for name in wanted.named.values() if name]
    return read_delimited(path, named, name.endswith(_DELIMITED))


def names_files(path: str, endings: tuple[str, ...]) -> bool:
    """Whether its first rows hold such a file's name, or its bytes."""
    if table := open_table(path, Wanted()):
        cells = [_file(cell) for row in table.head for cell in row if isinstance(cell, str | bytes) or _is_file(cell)]
    else:
        with files.open_text(path) as file:
            cells = list(file.read(1 << 16).splitlines())
    return any(isinstance(cell, bytes) or str(cell).strip().lower().endswith(endings) for cell in cells)


def _is_file(cell: Any) -> bool:
    return isinstance(cell, dict) and "path" in cell


def _is_absent(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _unprinted(cell: Any) -> Any:
    """pandas writes a list into a CSV file as Python prints it."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(re.sub(r"'\s+'", "', '", cell))  # numpy prints no commas
    return cell


def _text(cell: Any) -> str:
    """Words that are listed one by one become a sentence."""
    if isinstance(cell, str):
        words = _unprinted(cell) if cell.startswith(("['", '["')) else cell
        if isinstance(words, str):
            return cell.strip()
        cell = words
    if isinstance(cell, list | tuple) and all(isinstance(word, str) for word in cell):
        if len(cell) > 1 and any(" " in word.strip() for word in cell):
            raise ValueError("a row lists several texts, and each needs a row of its own")
        return " ".join(cell).strip()
    if isinstance(cell, list | dict):
        raise ValueError(f"it holds a {'list' if isinstance(cell, list) else 'JSON object'}, and not a text")
    return "" if _is_absent(cell) else files.decode(cell).strip() if isinstance(cell, bytes) else str(cell)


def _label(cell: Any) -> Any:
    cell = _unprinted(cell)
    if isinstance(cell, list | tuple):
        return list(cell)
    return None if _is_absent(cell) or isinstance(cell, dict) else label_text(cell) or None


def _file(cell: Any) -> Value:
    """The ``datasets`` library keeps a file's bytes in the row."""
    cell = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
    return cell if isinstance(cell, bytes) else _text(cell).replace("\\", "/")


def _located(item: Item, table_path: str) -> Item:
    """A file's name counts from the table's folder, or else from the working one."""
    if not isinstance(item.value, str):
        return item
    places = os.path.join(os.path.dirname(table_path), os.path.expanduser(item.value)), item.value
    if not (found := next(filter(os.path.isfile, places), "")):
        raise UsageError(f"{table_path} names the file {item.value}, and there is no {places[0]}.")
    return item._replace(value=found)


def from_table(table: Table, wanted: Wanted, source: str, most: int, most_labelled: int) -> Items:
    if not table.head:
        next(table.rows([]), None)  # it raises if the first row is why
        raise UsageError(f"{source} gives no inputs: it has no rows.")
    chosen = choose_columns(table, wanted, source)
    names = {role: table.columns[position] for role, position in chosen.items()}
    has_pair, has_label = "pair" in chosen, "label" in chosen
    read = _text if wanted.role == "text" else _file
    empty = 0

    def items() -> Iterator[Item]:
        nonlocal empty
        for row in table.rows(list(chosen.values())):
            try:
                value: Any = (_text(row[0]), _text(row[1])) if has_pair else read(row[0])
            except ValueError as error:
                raise UsageError(f"cannot use {source}: {error}. Choose another column with --columns.") from None
            label = _label(row[-1]) if has_label else None
            if isinstance(label, list) and isinstance(row[0], str) and row[0][:1].isspace() and value and not has_pair:
                value = row[0]  # spans count from its very start
            if all(value) if has_pair else value:
                yield Item(value, label)
            else:
                empty += 1

    found = draw(items(), most_labelled if has_label else most)
    if not found.drawn:
        blank = " or ".join(names[role] for role in names if role != "label")
        raise UsageError(f"{source} gives no inputs: in every row, {blank} is empty.")
    return found._replace(
        drawn=found.drawn if wanted.role == "text" else [_located(item, source) for item in found.drawn],
        label_names=table.class_names.get(names.get("label", ""), ()),
        found_in=f"from column{'s' if len(names) > 1 else ''} {', '.join(names.values())}",
        left_out=f"{count(empty, 'row')} with no {wanted.role}" if empty else "",
    )


def from_lines(path: str, wanted: Wanted, most: int) -> Items:
    with files.open_text(path) as file:
        found = draw((Item(text) for text in map(str.strip, file) if text), most)
    drawn = found.drawn if wanted.role == "text" else [_located(item, path) for item in found.drawn]
    return found._replace(drawn=drawn, found_in="a line each")


def _on_its_code_page(path: str, items: Items) -> str:
    """No byte says which code page a file is in. So the user is shown a word by which they can tell."""
    texts = (
        text for value, label in items.drawn for text in (*(value if isinstance(value, tuple) else [value]), label)
    )
    words = (word for text in texts if isinstance(text, str) for word in text.split() if not word.isascii())
    if _is_parquet(path) or files.encoding_of_file(path).startswith("utf") or not (word := next(words, "")):
        return ""
    return (
        f"{path} is not UTF-8, so it was read as Windows-1252, with words such as {word[:40]!r}. "
        'If that is garbled, as from Excel\'s "CSV (Macintosh)", save it as UTF-8.'
    )


def from_file(path: str, wanted: Wanted, most: int, most_labelled: int) -> Items:
    table = open_table(path, wanted)
    found = from_table(table, wanted, path, most, most_labelled) if table else from_lines(path, wanted, most)
    return found._replace(doubt=_on_its_code_page(path, found))
