"""What the user said of a model's inputs."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from doctor.models.items import records, rows
from doctor.models.items.columns import Wanted, is_usual, parse_columns
from doctor.models.items.sampling import Items
from matrix.errors import UsageError

ARRAY_ENDINGS = (".npz", ".npy")


def _is_item(value: Any) -> bool:
    """A text or a file's name, a pair of texts, or a row of a table."""
    if isinstance(value, Mapping):
        return any(isinstance(cell, str | os.PathLike) and is_usual(str(name)) for name, cell in value.items())
    parts = value if isinstance(value, tuple | list) and len(value) == 2 else [value]
    return all(isinstance(part, str | os.PathLike) for part in parts)


class Inputs(NamedTuple):
    #: A file, a folder or a function.
    source: str | None = None
    #: The sizes of made-up inputs, as ``--shape`` spells them.
    shapes: Sequence[str] = ()
    #: Calls or items that live in this process.
    items: Sequence[Any] = ()
    #: As ``--columns``, ``--preprocess`` and ``--task`` spell them.
    columns: Sequence[str] = ()
    preprocess: str = ""
    task: str = ""
    #: How many to take, if not the command's usual number.
    most: int | None = None

    @property
    def name(self) -> str:
        """Empty if the user gave none."""
        return self.source or ("the inputs" if self.items else "")

    @property
    def path(self) -> str:
        return os.path.expanduser(self.source or "")

    @property
    def are_rows(self) -> bool:
        """A table or a text file, or the like in this process."""
        if not self.source:
            return bool(self.items) and all(map(_is_item, self.items))
        if not os.path.isfile(self.path) or self.path.lower().endswith(ARRAY_ENDINGS):
            return False
        try:
            with zipfile.ZipFile(self.path) as archive:
                return not all(name.endswith(".npy") for name in archive.namelist())
        except (zipfile.BadZipFile, OSError):
            return True

    def wanted(self, **needs: Any) -> Wanted:
        return Wanted(**needs, named=parse_columns(self.columns))

    def rows(self, wanted: Wanted, most: int, most_labelled: int) -> Items:
        if self.source:
            found = rows.from_file(self.path, wanted, most, most_labelled)
        else:
            are_bare = not any(isinstance(item, Mapping | tuple | list) for item in self.items)
            given = [{wanted.role: item} for item in self.items] if are_bare else self.items
            found = rows.from_table(
                records.table_of(lambda: given, are_surely_pairs=True), wanted, self.name, most, most_labelled
            )
            found = found if isinstance(given[0], Mapping) and not are_bare else found._replace(found_in="")
        if not found.drawn:
            raise UsageError(f"{self.name} gives no inputs.")
        return found

    def prompts(self, most: int) -> list[str]:
        return [str(item.value) for item in self.rows(self.wanted(takes_pairs=False), most, most).drawn]
