"""The report as one page that needs no network. Its script draws the document, as text only."""

import json
from importlib.resources import files

from doctor.reports import Document, candidates
from doctor.reports.summary import MARKS
from doctor.wording import SHORT

_INERT = str.maketrans({"<": "\\u003c", ">": "\\u003e", "&": "\\u0026"})


def render(document: Document) -> str:
    page, style, script, plot = (
        files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.css", "page.js", "plot.js")
    )
    marks = {status: mark for status, (mark, _) in MARKS.items()}
    data = {"report": document, "marks": marks, "dtypes": SHORT, "paths": candidates.table(document)}
    # The data goes in last, so that nothing in it is taken for a placeholder.
    page = page.replace("/*STYLE*/", style).replace("/*SCRIPT*/", script + plot)
    return page.replace("/*DATA*/", json.dumps(data, separators=(",", ":")).translate(_INERT))
