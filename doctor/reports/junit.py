"""The report as JUnit XML: a test case for each cell, path, change and problem in a log or a program.

What works passes. What is wrong, crashes, hangs, got worse or is required and does not work
fails. A refusal that nobody required, and all that was not tested, is skipped.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

from doctor.reports import Document, summary
from doctor.reports.text import printable
from probes.api.outcome import Status, id_matches, works

_TOTALS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


class _Case(NamedTuple):
    group: str
    name: str
    #: The element that says why it did not pass, if it did not.
    result: str | None
    message: str


def _result(item: dict[str, Any], document: Document) -> str | None:
    if works(item["status"], item["runs_as"], document.get("native", False)):
        return None
    if item["status"] == Status.ERROR:
        return "error"
    required = any(id_matches(item["id"], glob) for glob in document.get("required", ()))
    required = item.get("required", required and item["id"] not in document.get("exempt", ()))
    return "failure" if required or item["status"] in (Status.WRONG, Status.CRASHED, Status.TIMEOUT) else "skipped"


def _cases(document: Document) -> Iterator[_Case]:
    for cell in document["cells"]:
        group = ".".join(filter(None, (cell.get("stack"), cell["backend"], cell["device"])))
        fallback = f"\nFallback: {summary.fallback_text(cell)}" if cell["fallback"] else ""
        yield _Case(group, cell["id"], _result(cell, document), f"{cell['status']}: {cell['message']}{fallback}")
    for path in document["paths"] if document["command"] != "doctor" else ():
        result = _result(path, document)
        lost = result == "failure" and document["command"] == "optimize" and document["ok"]  # as most candidates do
        lost = lost or (result == "failure" and path.get("required") is False)
        group = ".".join(filter(None, (path.get("stack"), "paths")))
        yield _Case(group, path["id"], "skipped" if lost else result, f"{path['status']}: {path['reason']}")
    for model in document.get("models", ()):
        group = ".".join(filter(None, (model.get("stack"), "models")))
        title = f"{model['stack']}: {model['name']}" if model.get("stack") else model["name"]
        causes = [one["cause"] for one in document["findings"] if one["title"].startswith((f"{title}:", f"{title}."))]
        yield _Case(group, model["name"], None if model["ok"] else "failure", "\n".join([model["verdict"], *causes]))
    for change in document.get("changes", ()):
        result = {"worse": "failure", "missing": "skipped"}.get(change["kind"])
        yield _Case(
            "changes", change["id"], result, f"{change['old']} -> {change['new']}: {summary.change_message(change)}"
        )
    for finding in document["findings"] if document["command"] == "explain" else ():
        quotes = (f"Line {quote['line']}: {quote['text']}" for quote in finding["log"])
        message = "\n".join([finding["title"], *quotes, finding["cause"], f"Fix: {finding['fix']}"])
        yield _Case("log", finding["id"], "failure", message)
    for finding in document["findings"] if document["command"] == "run" else ():
        name = f"{finding['id']} {summary.lines_of(finding)}".strip()
        result = "failure" if finding["severity"] == "error" and not document["ok"] else "skipped"
        yield _Case("program", name, result, "\n".join([finding["title"], finding["cause"], f"Fix: {finding['fix']}"]))
    is_told = not all(model["ok"] for model in document.get("models", ()))
    if not (is_told or (document["ok"] and document["cells"])):
        yield _Case("doctor", document["command"], None if document["ok"] else "failure", document["verdict"])


def render(document: Document) -> str:
    cases = list(_cases(document))
    totals = {total: str(sum(case.result == result for case in cases)) for result, total in _TOTALS.items()}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {"name": "optdoctor", "tests": str(len(cases)), **totals})
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=printable(case.group), name=printable(case.name))
        if case.result:
            message = printable(case.message)
            ElementTree.SubElement(element, case.result, message=message.partition("\n")[0]).text = message
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
