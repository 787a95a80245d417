"""The paths as a table, with what ``optimize`` measured for each."""

from collections.abc import Iterator
from typing import Any

from doctor.reports import Document, summary
from doctor.reports.text import LEAST_ROOM, Line, paragraph
from doctor.wording import size, title_of_metric


def chosen_ids(document: Document) -> set[str]:
    return {path["id"] for path in (document["chosen"], *document.get("components", {}).values()) if path}


def _metric(document: Document) -> str:
    """The one that the table has a column for: the first of the first path that has any."""
    return next((name for path in document["paths"] for name in path.get("metrics", ())), "")


def _heads(metric: str) -> list[str]:
    return [*([title_of_metric(metric)] if metric else []), "speed-up", "size", "dB"]


def _score(figures: dict[str, float]) -> str:
    """Paths are verified on different inputs, so each has the original's figure on its own."""
    return " → ".join(f"{figures[key]:.3f}" for key in ("original", "result") if key in figures)


def _decibels(snr_db: float | None, has_score: bool) -> str:
    """Outputs of other lengths have no dB, and may still score well."""
    from probes.api.trials import PERFECT  # a cached overview needs nothing else of that module

    if snr_db is None:
        return ""
    if snr_db <= -PERFECT:
        return "-" if has_score else "broken"
    return "exact" if snr_db >= PERFECT else f"{snr_db:.1f}"


def _figures(path: dict[str, Any], metric: str) -> list[str]:
    speedup, spread = path.get("speedup"), path.get("spread")
    score = _score(path.get("metrics", {}).get(metric, {}))
    return [
        *([score] if metric else []),
        f"{speedup:.2f}x" + (f" ±{spread:.0%}" if spread else "") if speedup else "",
        size(path["size_bytes"]) if path.get("size_bytes") else "",
        _decibels(path["snr_db"], bool(score)),
    ]


def _reason(path: dict[str, Any], chosen: set[str]) -> str:
    return "; ".join(filter(None, ("chosen" if path["id"] in chosen else "", path["reason"])))


def table(document: Document) -> tuple[list[str], list[list[str]]]:
    """The head and the rows."""
    if document.get("stacks") and document.get("models"):
        return summary.models_by_stack(document)
    chosen, measured, rows = chosen_ids(document), document["command"] == "optimize", []
    metric = _metric(document)
    for path in document["paths"]:
        time, figures = summary.duration(path["milliseconds"]), _figures(path, metric) if measured else []
        rows.append([path["id"], path["status"], time, *figures, _reason(path, chosen)])
    return ["path", "status", "time", *(_heads(metric) if measured else ()), "reason"], rows


def lines(document: Document, columns: int) -> Iterator[Line]:
    """A line for each path. Where the terminal is narrow, a long reason goes below it."""
    chosen, paths = chosen_ids(document), document["paths"]
    metric = _metric(document)
    rows = [[path["id"], *_figures(path, metric)] for path in paths]
    head = ["path", *_heads(metric)]
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]

    def padded(row: list[str]) -> str:
        shown = [text.rjust(width) for text, width in zip(row[1:], widths[1:], strict=True)]
        return "  ".join([row[0].ljust(widths[0]), *(shown if any(row[1:]) else ()), ""])

    if any(any(row[1:]) for row in rows):
        yield [(f"  {padded(head)}", "dim")]
    for path, row in zip(paths, rows, strict=True):
        mark, style = ("•", "green") if path.get("planned") else summary.MARKS[path["status"]]
        won = path["id"] in chosen
        lead = [(f"{mark} ", style), (padded(row), "bold" if won else "")]
        reason = _reason(path, chosen)
        room = columns - 2 - len(lead[1][0])
        if len(reason) > room and room < max(len(reason) / 2, LEAST_ROOM):
            yield lead
            lead = [("    ", "")]
        yield from paragraph(lead, reason, columns, "green" if won else "dim")
