"""``doctor diff OLD NEW``: what changed between two reports."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from typing import Any

from doctor.report import Report
from doctor.reports.stored import load
from doctor.wording import count, listed
from matrix import diff


def _tally(changes: Iterable[diff.Change]) -> str:
    """``1 model and 2 paths``."""
    kinds = Counter(subject for subject, _ in dict.fromkeys((change.subject, change.id) for change in changes))
    return listed(count(number, subject) for subject, number in kinds.items()) if kinds else ""


def run(options: Namespace) -> Report:
    old, new = load(options.old), load(options.new)
    changes, shared = (
        diff.changes(old, new),
        {subject: number for subject, number in diff.in_common(old, new).items() if number},
    )
    bad = [] if shared else ["the two reports have nothing in common"]
    if worse := _tally(change for change in changes if change.kind == diff.WORSE):
        bad.append(f"{worse} got worse")
    if lost := _tally(change for change in changes if change.kind == diff.MISSING and change.fails):
        bad.append(f"the new report lacks {lost} that passed")
    verdict = ", and ".join(bad)
    if not bad:
        compared = listed(count(number, subject) for subject, number in shared.items())
        verdict = f"no {listed(shared, 'or')} got worse ({count(len(changes), 'change')} in {compared})"
    details: dict[str, Any] = {
        "changes": [change._asdict() for change in changes],
        "versions": diff.version_changes(old, new),
    }
    if old.get("model") != new.get("model") and old.get("model") and new.get("model"):
        details["notes"] = [f"The old report is on {old['model']}, and the new one on {new['model']}."]
    return Report("diff", not bad, f"{verdict[0].upper()}{verdict[1:]}", details=details)
