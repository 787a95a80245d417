"""``doctor diff OLD NEW``: what changed between two reports."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable

from doctor.report import Report
from doctor.reports.stored import load
from doctor.wording import count, listed
from matrix import diff


def _tally(changes: Iterable[diff.Change]) -> str:
    """``1 model and 2 paths``."""
    kinds = Counter(of for of, _ in dict.fromkeys((change.of, change.id) for change in changes))
    return listed(count(number, of) for of, number in kinds.items()) if kinds else ""


def run(options: Namespace) -> Report:
    old, new = load(options.old), load(options.new)
    changes, shared = diff.changes(old, new), {of: number for of, number in diff.in_common(old, new).items() if number}
    bad = [] if shared else ["the two reports have nothing in common"]
    if worse := _tally(change for change in changes if change.kind == diff.WORSE):
        bad.append(f"{worse} got worse")
    if lost := _tally(change for change in changes if change.kind == diff.MISSING and change.fails):
        bad.append(f"the new report lacks {lost} that passed")
    verdict = ", and ".join(bad)
    if not bad:
        compared = listed(count(number, of) for of, number in shared.items())
        verdict = f"no {listed(shared, 'or')} got worse ({count(len(changes), 'change')} in {compared})"
    details = {"changes": [change._asdict() for change in changes], "versions": diff.version_changes(old, new)}
    return Report("diff", not bad, f"{verdict[0].upper()}{verdict[1:]}", details=details)
