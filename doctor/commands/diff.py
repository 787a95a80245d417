"""``doctor diff OLD NEW``: what changed between two reports."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter

from doctor.report import Report
from doctor.reports.stored import load
from doctor.wording import count
from matrix import diff
from probes.outcome import EMULATED, OK, UNVERIFIED


def run(options: Namespace) -> Report:
    old, new = load(options.old), load(options.new)
    changes = diff.changes(old, new)
    kinds = Counter(change.kind for change in changes)
    # Left out is not passed: a cell that the baseline counted on must be in the new report.
    lost = sum(change.kind == diff.MISSING and change.old in (OK, EMULATED, UNVERIFIED) for change in changes)
    bad = [f"{count(kinds[diff.WORSE], 'cell')} got worse"] * bool(kinds[diff.WORSE])
    bad += [f"the new report lacks {count(lost, 'cell')} that passed"] * bool(lost)
    verdict = (
        ", and ".join(bad)
        or f"no cell got worse ({count(len(changes), 'change')} in {count(len(new['cells']), 'cell')})"
    )
    details = {"changes": [change._asdict() for change in changes], "versions": diff.version_changes(old, new)}
    return Report("diff", not bad, f"{verdict[0].upper()}{verdict[1:]}", details=details)
