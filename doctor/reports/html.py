"""The report as one page that needs no network. Its script draws the document, as text only."""

from __future__ import annotations

import json
from importlib.resources import files

from doctor.reports import Document
from doctor.reports.summary import MARKS, SHORT

_INERT = str.maketrans({"<": "\\u003c", ">": "\\u003e", "&": "\\u0026"})


def render(document: Document) -> str:
    page, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    data = {"report": document, "marks": {status: mark for status, (mark, _) in MARKS.items()}, "dtypes": SHORT}
    # The data goes in last, so that nothing in it is taken for a placeholder.
    page = page.replace("/*STYLE*/", style).replace("/*SCRIPT*/", script)
    return page.replace("/*DATA*/", json.dumps(data, separators=(",", ":")).translate(_INERT))
