"""``[tool.optdoctor]`` in the nearest ``pyproject.toml``. Every command reads this, so it imports little."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from doctor import files
from matrix.errors import UsageError, suggestion

FILE, TABLE = "pyproject.toml", "tool.optdoctor"
MODELS = f"{TABLE}.models"
EXAMPLE = f'[{MODELS}.NAME] with model = "model.onnx"'


class Config(NamedTuple):
    """The file as the user would type it here, and its table."""

    path: str
    table: Mapping[str, Any]

    def located(self, name: str) -> str:
        """A path in the file is relative to it."""
        return os.path.normpath(os.path.join(os.path.dirname(self.path), os.path.expanduser(name)))

    def mistake(self, table: str, what: str) -> UsageError:
        return UsageError(f"{self.path}: [{table}] {what}")

    def ensure_keys(self, table: str, given: Iterable[str], known: Collection[str]) -> None:
        if unknown := [key for key in given if key not in known]:
            hint = suggestion(unknown[0], known, f"It takes: {', '.join(known)}.")
            raise self.mistake(table, f"has the unknown key '{unknown[0]}'. {hint}")

    def model_names(self) -> list[str]:
        tables = self.table.get("models", {})
        if not (isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())):
            raise self.mistake(MODELS, f"has a table for each model, as in {EXAMPLE}.")
        return list(tables)

    def texts(self, table: str, key: str, value: object) -> list[str]:
        """One text stands for a list of it."""
        found = [value] if isinstance(value, str) else value
        if not (isinstance(found, list) and all(isinstance(one, str) for one in found)):
            raise self.mistake(table, f'takes {key} as a list of texts, as in {key} = ["..."].')
        return found


def _parsed(path: str) -> Any:
    if b"optdoctor" not in files.read_bytes(path).replace(b"\0", b""):  # decoding and parsing cost imports
        return None
    text = files.read_text(path)
    try:
        return files.parse_toml(text).get("tool", {}).get("optdoctor")
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def find(start: str = ".") -> Config | None:
    """In that folder or above it. None if the nearest such file has no table of ours."""
    folder = os.path.abspath(start)
    while not os.path.isfile(os.path.join(folder, FILE)):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    path = os.path.relpath(os.path.join(folder, FILE))
    if (table := _parsed(path)) is None:
        return None
    config = Config(path, table)
    if not isinstance(table, dict):
        raise config.mistake(TABLE, "must be a table.")
    config.ensure_keys(TABLE, table, ("probes", "models"))
    return config


def probe_files(given: Iterable[str] = (), start: str = ".") -> list[str]:
    """The config's and these, as whole paths."""
    config = find(start)
    own = (
        [config.located(name) for name in config.texts(TABLE, "probes", config.table.get("probes", []))]
        if config
        else []
    )
    for path in (*own, *given):
        if not path.lower().endswith(".py"):
            raise UsageError(f"cannot use {path} as probes: they are a .py file that sets OPS to a list of doctor.Op.")
    return files.whole_paths([*own, *given])
