"""The report in a terminal: the verdict first, a line for what is fine, a paragraph for what is not."""

from collections import Counter
from collections.abc import Iterator
from math import inf
from typing import Any

from doctor.reports import Document, candidates, grid, summary
from doctor.reports.summary import MARKS
from doctor.reports.text import Line, paragraph
from doctor.wording import SHORT, gist, some
from matrix.selection import HEAVY_OPS

_SEVERITIES = {"error": ("✗ ", "bold red"), "warning": ("! ", "bold yellow"), "info": ("• ", "cyan")}
_MOST_CHANGES = 40
_SCREEN = 60


def _is_brief(document: Document) -> bool:
    return document["command"] == "doctor" and not document.get("verbose")


def _verdict(document: Document, columns: int) -> Iterator[Line]:
    lead = ("✓ ", "bold green") if document["ok"] else ("✗ ", "bold red")
    yield from paragraph([lead], document["verdict"], columns, "bold")
    for note in document.get("notes", ()):
        yield from paragraph([("  ", "")], note, columns, "dim")


def _code(document: Document, columns: int) -> Iterator[Line]:
    for row in ((document["chosen"] or {}).get("code") or "").splitlines():
        yield [(f"    {row}", "cyan")]


def _standing(backend: dict[str, Any], statuses: list[str]) -> str:
    """The status whose mark stands for a whole backend: the best that it reached."""
    if backend["problem"]:
        return "unsupported" if backend["installed"] else "unavailable"
    return next((status for status in MARKS if status in statuses), "skipped")


def _backends(document: Document, columns: int) -> Iterator[Line]:
    for stack, environment in summary.environments(document).items():
        yield [(f"{stack} {summary.machine_line(environment)}".strip()[:columns], "dim")]
        names = {name: f"{info['title']} {info['version']}" for name, info in environment["backends"].items()}
        for name, info in environment["backends"].items():
            cells = [cell for cell in document["cells"] if cell["backend"] == name and cell.get("stack", "") == stack]
            statuses = [cell["status"] for cell in cells]
            devices = ", ".join(dict.fromkeys(cell["device"] for cell in cells))
            problem = gist(info["problem"], 80) if info["installed"] else "not installed"
            mark = MARKS[_standing(info, statuses)]
            lead = [(f"{mark[0]} ", mark[1]), (names[name].ljust(max(map(len, names.values())) + 2), "")]
            yield from paragraph(lead, problem or f"{devices}: {summary.counts(statuses)}", columns, "dim")


def _finding(finding: dict[str, Any], columns: int, brief: bool) -> Iterator[Line]:
    indent = [("  ", "")]
    if brief and finding["id"] != "backend-missing":
        yield from paragraph([_SEVERITIES["info"]], finding["title"], columns)
        return
    yield from paragraph([_SEVERITIES[finding["severity"]]], finding["title"], columns, "bold")
    if not brief:
        if lines := summary.lines_of(finding):
            yield from paragraph([("  At: ", "dim")], lines, columns, "cyan")
        for quote in finding["log"]:
            yield from paragraph([(f"  Line {quote['line']}: ", "dim")], quote["text"], columns, "dim")
        yield from paragraph(indent, finding["cause"], columns)
        if finding["nodes"]:
            yield from paragraph([("  Nodes: ", "dim")], some(finding["nodes"], 12), columns)
        yield from paragraph([("  Fix: ", "green")], summary.advice_of(finding), columns)
    for row in finding["command"].splitlines():
        yield [(f"    {row}", "cyan")]


def _needs_no_action(finding: dict[str, Any]) -> bool:
    """A few emulated ops, beside products that are native. The backend's line counts them."""
    ops = {cell.rpartition("/")[2] for cell in finding["evidence"]}
    return finding["id"] == "dtype-emulated" and ops.isdisjoint(HEAVY_OPS)


def _findings(document: Document, columns: int) -> Iterator[Line]:
    """In an overview, what is only good to know gets a line. Single ops come last, and several refusals share one."""
    if not _is_brief(document):
        for finding in document["findings"]:
            yield from _finding(finding, columns, brief=False)
        return
    minor = [finding for finding in document["findings"] if finding["severity"] == "info"]
    refusals = [finding for finding in minor if finding["id"] == "op-unsupported"]
    refusals = refusals if len(refusals) > 1 else []
    for finding in sorted(document["findings"], key=lambda one: one in minor and one["id"].startswith("op-")):
        if finding not in refusals and not _needs_no_action(finding):
            yield from _finding(finding, columns, brief=finding in minor)
    if ops := Counter(cell.rpartition("/")[2] for finding in refusals for cell in finding["evidence"]):
        names = some((op for op, _ in ops.most_common()), 4)
        yield from paragraph([_SEVERITIES["info"]], f"Some backends refuse some dtypes of {names}", columns)


def _path_names(paths: list[dict[str, Any]]) -> str:
    """``torch/cpu f16 bf16, openvino/cpu f16``."""
    places: dict[str, list[str]] = {}
    for path in paths:
        places.setdefault(path["id"].rpartition("/")[0], []).append(SHORT.get(path["dtype"], path["dtype"]))
    return ", ".join(" ".join([place, *dtypes]) for place, dtypes in places.items())


def _race(timed: list[dict[str, Any]], columns: int) -> Iterator[Line]:
    """The fastest, and the others together."""
    first, *others = timed
    mark, style = MARKS[first["status"]]
    lines = [f"{_path_names([first])}: {summary.duration(first['milliseconds'])}, chosen"]
    lines += ["; ".join(f"{_path_names([one])} {one['reason']}" for one in others)] if others else []
    for line in lines:
        yield from paragraph([(f"{mark} ", style)], line, columns)


def _paths(document: Document, columns: int) -> Iterator[Line]:
    """The chosen one first, and a line for all those that lost for one reason.

    An overview that found a path leaves out those that its backends and findings account for.
    """
    chosen = candidates.chosen_ids(document)
    order = list(MARKS)
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    by_speed = sorted(document["paths"], key=lambda path: (path["milliseconds"] or inf, order.index(path["status"])))
    paths = sorted(by_speed, key=lambda path: path["id"] not in chosen)
    if _is_brief(document) and chosen and paths[0]["milliseconds"]:
        yield from _race([path for path in paths if path["milliseconds"]], columns)
        told = ("emulated", "unverified", "skipped")
        paths = [path for path in paths if not path["milliseconds"] and path["status"] not in told]
    for path in paths:
        is_unasked = path.get("required") is False and path["status"] in ("skipped", "unavailable")
        if not is_unasked and (path["status"] != "unavailable" or document["command"] != "doctor"):
            time = summary.duration(path["milliseconds"])
            reason = ", ".join(filter(None, (time, "chosen" if path["id"] in chosen else "", path["reason"])))
            groups.setdefault((path["status"], reason), []).append(path)
    for (status, reason), alike in groups.items():
        mark, style = MARKS[status]
        yield from paragraph([(f"{mark} ", style)], f"{_path_names(alike)}: {reason or status}", columns)


def _changes(document: Document, columns: int) -> Iterator[Line]:
    for name, versions in document.get("versions", {}).items():
        yield [(f"{name}: ", "bold"), (f"{versions['old'] or 'absent'} -> {versions['new'] or 'absent'}", "")]
    changes = document.get("changes", [])
    for change in changes[:_MOST_CHANGES]:
        style = {"worse": "red", "missing": "yellow", "better": "green"}.get(change["kind"], "dim")
        what = f"{change['id']}: {change['old'] or 'not run'} -> {change['new'] or 'not run'}"
        yield [(change["kind"].ljust(8), style), (what, "")]
        if change["kind"] in ("worse", "missing") and (message := summary.change_message(change)):
            yield from paragraph([(" " * 8, "")], message, columns, "dim")
    if changes[_MOST_CHANGES:]:
        yield [(f"and {len(changes) - _MOST_CHANGES:,} more; --json or --report has them all", "dim")]


def _repairs(document: Document, columns: int) -> Iterator[Line]:
    for repair in document.get("repairs", ()):
        nodes = f": {some(places, 4)}" if (places := summary.places_of(repair)) else ""
        yield from paragraph([("• ", "green")], f"{repair['summary']}{nodes}", columns)


def _ops(document: Document, columns: int) -> Iterator[Line]:
    for entry in document["ops"]:
        dtypes = " ".join(
            short for dtype, short in SHORT.items() if any(dtype in found for found in entry["dtypes"].values())
        )
        yield from paragraph(
            [(entry["op"].ljust(26), "bold")], f"{dtypes}; {', '.join(entry['dtypes'])}", columns, "dim"
        )


def _explained(document: Document, columns: int) -> Iterator[Line]:
    for number, finding in enumerate(document["findings"]):
        if number:
            yield []
        yield from _finding(finding, columns, brief=False)


def _history(document: Document, columns: int) -> Iterator[Line]:
    for release, status, source in summary.history(document):
        mark, style = MARKS.get(status, MARKS["unavailable"])
        yield [(f"{mark} ", style), (f"{release:<10}{status:<14}", ""), (source, "dim")]


def _footer(document: Document, columns: int) -> Iterator[Line]:
    more = "Every path, cause and fix: doctor -v. The whole grid: doctor matrix." if _is_brief(document) else ""
    for note in filter(None, (more, summary.cache_note(document))):
        yield from paragraph([], note, columns, "dim")


_SECTIONS = {
    "doctor": (_backends, _paths, _findings, _footer),
    "matrix": (grid.lines, _backends, _findings, _footer),
    "check": (_code, _findings, _paths),
    "repair": (_repairs, _findings),
    "optimize": (_code, _repairs, candidates.lines, _findings),
    "run": (_repairs, _explained),
    "explain": (_explained, _footer),
    "history": (_history,),
    "diff": (_changes,),
    "list": (_ops,),
}


def lines(document: Document, columns: int) -> Iterator[Line]:
    verdict = list(_verdict(document, columns))
    sections = [list(section(document, columns)) for section in _SECTIONS.get(document["command"], (_findings,))]
    if sum(map(len, sections)) > _SCREEN:  # the first one has scrolled away
        sections.append(verdict)
    yield from verdict
    for rows in filter(None, sections):
        yield from ([], *rows)
