"""Causes and fixes, as data: ``faults.json`` for what was run, and ``errors/`` for what a log shows.

``schema.json`` describes both.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from doctor import files
from doctor.report import Finding, Severity

FOLDER = Path(__file__).parent


class Entry(NamedTuple):
    """The words for one kind of fault."""

    title: str
    fix: str
    cause: str = ""
    repair: str | None = None
    command: str = ""
    severity: str = Severity.ERROR
    id: str = ""

    def finding(self, kind: str, words: Mapping[str, str], examples: Sequence[str] = ()) -> Finding:
        title, cause, fix = (text.format_map(words) for text in (self.title, self.cause, self.fix))
        cause = "\n".join(filter(None, (cause.strip(), *examples)))
        return Finding(self.id or kind, Severity(self.severity), title, cause, fix, self.command)


def errors(family: str) -> dict[str, Any]:
    return files.parse_toml((FOLDER / "errors" / f"{family}.toml").read_text("utf-8"))


#: JSON, since the preflight checks also run in a Python 3.10 that has no reader for TOML.
FAULTS = json.loads((FOLDER / "faults.json").read_text("utf-8"))
GRAPH_FAULTS, MODULE_FAULTS, DATA_FAULTS = (
    {kind: Entry(**fields) for kind, fields in FAULTS[table].items()} for table in ("graph", "module", "data")
)
PROGRAM_FAULTS = MODULE_FAULTS | {
    kind: Entry(**FAULTS["module"].get(kind, {}) | fields) for kind, fields in FAULTS["program"].items()
}
