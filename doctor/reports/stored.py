"""The JSON form: write it, and read it back."""

import json
from typing import Any

from doctor import files
from doctor.report import SCHEMA
from doctor.reports import Document
from matrix.errors import UsageError
from probes.api.outcome import STATUSES


def render(document: Document) -> str:
    """A line for each item of a list, so that a baseline under version control diffs well."""
    fields = []
    for name, value in document.items():
        rows = isinstance(value, list) and value
        body = "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n ]" if rows else json.dumps(value)
        fields.append(f" {json.dumps(name)}: {body}")
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _is_cell(cell: Any) -> bool:
    texts = ("message", "runs_as", "stack")
    has_id = isinstance(cell, dict) and isinstance(cell.get("id"), str)
    return has_id and cell.get("status") in STATUSES and all(isinstance(cell.get(name), str | None) for name in texts)


def _is_path(path: Any) -> bool:
    figures = ("snr_db", "milliseconds", "speedup", "size_bytes")
    if not (_is_cell(path) and isinstance(metrics := path.get("metrics", {}), dict)):
        return False
    time = path.get("relative_time") or {"workload": "", "ratio": 1}
    has_time = isinstance(time, dict) and "workload" in time and isinstance(time.get("ratio"), int | float)
    has_metrics = all(isinstance(one, dict) and isinstance(one.get("result"), int | float) for one in metrics.values())
    has_figures = all(isinstance(path.get(name), int | float | None) for name in figures)
    return has_time and time["ratio"] > 0 and has_metrics and has_figures


def _is_model(model: Any) -> bool:
    return isinstance(model, dict) and {"name", "ok", "verdict"} <= model.keys()


def _is_environment(found: Any) -> bool:
    packages = found.get("packages", {}) if isinstance(found, dict) else None
    return isinstance(packages, dict) and all(
        isinstance(version, str | None) for version in (found.get("python"), *packages.values())
    )


def _fault(document: Any) -> str:
    if not isinstance(document, dict) or type(document.get("schema")) is not int:
        return 'it has no "schema" number'
    if document["schema"] != SCHEMA:
        return f"it has schema {document['schema']}, and this optdoctor reads schema {SCHEMA}"
    if not isinstance(document.get("cells"), list) or document.get("command") in ("diff", "list", "history"):
        return "it holds no cells"
    if damaged := [number for number, cell in enumerate(document["cells"], 1) if not _is_cell(cell)]:
        return f"cell {damaged[0]} has no id or no known status"
    for field, is_whole in (("paths", _is_path), ("models", _is_model)):
        if not (isinstance(items := document.get(field, []), list) and all(map(is_whole, items))):
            return f"its {field} are damaged"
    stacks = document.get("stacks", {})
    whole = isinstance(stacks, dict) and all(
        map(_is_environment, (document.get("environment") or {}, *stacks.values()))
    )
    return "" if whole else "its environment is damaged"


def load(path: str) -> Document:
    data = files.read_bytes(path)
    try:
        document: Document = json.loads(data)
        fault = _fault(document)
    except (ValueError, RecursionError) as error:
        fault = f"it is not JSON ({error})" if data.strip() else "it is empty"
    if fault:
        raise UsageError(f"{path} is not a report from `doctor --json` or `--report`: {fault}")
    return document
