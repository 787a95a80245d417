"""Ways to arrange a document's cells, shared by the formats."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from doctor.reports import Document
from doctor.wording import count, gist, proof, some
from probes import dtypes
from probes.api.outcome import STATUSES, Basis, Outcome

#: For each status: its mark, and its colour in a terminal.
MARKS = {
    "ok": ("✓", "green"),
    "emulated": ("~", "yellow"),
    "unverified": ("?", "cyan"),
    "wrong": ("W", "bold red"),
    "unsupported": ("✗", "red"),
    "crashed": ("C", "bold magenta"),
    "timeout": ("T", "bold magenta"),
    "unavailable": ("-", "dim"),
    "skipped": ("/", "dim"),
    "error": ("E", "bold red"),
}


def counts(statuses: Iterable[str]) -> str:
    found = Counter(statuses)
    return ", ".join(f"{found[status]:,} {status}" for status in STATUSES if found[status])


def tally(outcomes: Sequence[Outcome]) -> str:
    return f"{count(len(outcomes), 'cell')}: {counts(outcome.status for outcome in outcomes)}"


class Block(NamedTuple):
    """The cells of one backend and device on one stack, by op and dtype. An op has its mode, as in the id."""

    title: str
    dtypes: list[str]
    cells: dict[tuple[str, str], dict[str, Any]]


def blocks(document: Document) -> list[Block]:
    groups: dict[tuple[str, str], dict[tuple[str, str], dict[str, Any]]] = {}
    for cell in document["cells"]:
        place = f"{cell['backend']}/{cell['device']}", cell.get("stack", "")
        groups.setdefault(place, {})[cell["id"].rpartition("/")[2], cell["dtype"]] = cell
    return [
        Block(" ".join(place).strip(), sorted({dtype for _, dtype in cells}, key=dtypes.KNOWN.index), cells)
        for place, cells in groups.items()
    ]


def ops_of(shown: Iterable[Block]) -> list[str]:
    return list(dict.fromkeys(op for block in shown for op, _ in block.cells))


def environments(document: Document) -> dict[str, dict[str, Any]]:
    """By stack. The name is empty in a report on one stack."""
    return dict(document.get("stacks") or ({"": document["environment"]} if document.get("environment") else {}))


def models_by_stack(document: Document) -> tuple[list[str], list[list[str]]]:
    """The head and the rows of a table on a project's models."""
    stacks, found = list(environments(document)), dict[str, dict[str, str]]()
    for model in document.get("models", ()):
        stack = model.get("stack", "")
        found.setdefault(model["name"], {})[stack] = "✓ passes" if model["ok"] else "✗ fails"
    for path in document["paths"] if found else ():
        if path.get("required") or path["status"] not in ("skipped", "unavailable"):
            time = f", {path['slowdown']:.2f}x the time" if path.get("slowdown") else ""
            found.setdefault(path["id"], {})[path.get("stack", "")] = (
                f"{MARKS[path['status']][0]} {path['status']}{time}"
            )
    return ["", *stacks], [[name, *(found[name].get(stack, "") for stack in stacks)] for name in sorted(found)]


def change_message(change: dict[str, Any]) -> str:
    """With the versions that may be to blame."""
    from matrix.diff import in_words

    return " ".join(
        filter(None, (gist(change["message"]), change.get("versions") and f"({in_words(change['versions'])})"))
    )


def machine_line(environment: dict[str, Any]) -> str:
    python = environment["python"] and f"Python {environment['python']}"  # a built-in machine has none
    parts = [python, environment["system"].partition(" ")[0], environment["cpu"]]
    return ", ".join(filter(None, [*parts, *(gpu["name"] for gpu in environment["gpus"])]))


def duration(milliseconds: float | None) -> str:
    if not milliseconds:
        return ""
    return f"{milliseconds:.3g} ms" if milliseconds < 999 else f"{milliseconds / 1000:.1f} s"


def fallback_text(cell: dict[str, Any]) -> str:
    fallback = cell["fallback"]
    shown = fallback and proof(fallback["verified"], cell.get("basis", Basis.RAN))
    return f"{fallback['summary']} ({'converts; not run' if shown == 'converts' else shown})" if fallback else ""


def lines_of(finding: dict[str, Any]) -> str:
    """``net.py:12, net.py:30``. A stored report may be older than that field."""
    return some((f"{one['file']}:{one['line']}" for one in finding.get("where", ())), 6)


def places_of(repair: dict[str, Any]) -> list[str]:
    """The line that a program's repair was made at, and the nodes."""
    return [*(f"{one['file']}:{one['line']}" for one in repair.get("where", ())[:1]), *repair["nodes"]]


def advice_of(finding: dict[str, Any]) -> str:
    """The fix without its command."""
    return str(finding["fix"].removesuffix(finding["command"]).strip())


def history(document: Document) -> list[tuple[str, str, str]]:
    return [(row["release"], row["status"] or "not measured", row["source"]) for row in document.get("history", ())]


def cache_note(document: Document) -> str:
    cached = sum(cell["cached"] for cell in document["cells"])
    return f"{cached:,} of {len(document['cells']):,} cells are cached; --no-cache runs them again." if cached else ""
