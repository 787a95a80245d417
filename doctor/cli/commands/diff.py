"""``doctor diff OLD NEW``: what changed between two reports."""

from argparse import Namespace
from collections import Counter

from doctor.report import Report
from doctor.reports.stored import load
from doctor.wording import count
from matrix import diff
from probes.api.outcome import Status


def run(options: Namespace) -> Report:
    old, new = load(options.old), load(options.new)
    changes = diff.changes(old, new)
    kinds = Counter(change.kind for change in changes)
    # Left out is not passed: a cell that the baseline counted on must be in the new report.
    passed = (Status.OK, Status.EMULATED, Status.UNVERIFIED)
    bad = [f"{count(kinds[diff.WORSE], 'cell')} got worse"] if kinds[diff.WORSE] else []
    if lost := sum(change.kind == diff.MISSING and change.old in passed for change in changes):
        bad.append(f"the new report lacks {count(lost, 'cell')} that passed")
    good = f"no cell got worse ({count(len(changes), 'change')} in {count(len(new['cells']), 'cell')})"
    verdict = ", and ".join(bad) or good
    details = {"changes": [change._asdict() for change in changes], "versions": diff.version_changes(old, new)}
    return Report("diff", not bad, f"{verdict[0].upper()}{verdict[1:]}", details=details)
