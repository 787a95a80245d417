"""``doctor matrix``: any part of the whole matrix."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from doctor import gates
from doctor.commands import filters_of, open_lab
from doctor.findings import diagnose
from doctor.report import Report
from doctor.reports.summary import counts
from doctor.wording import count
from matrix.selection import Selection
from probes.outcome import Outcome


def tally(outcomes: Sequence[Outcome]) -> str:
    return f"{count(len(outcomes), 'cell')}: {counts(outcome.status for outcome in outcomes)}"


def run(options: Namespace) -> Report:
    with open_lab(options) as lab:
        selection = Selection(lab.catalog, filters_of(options), required=options.require)
        outcomes = lab.run(selection)
    failure = gates.failure(selection, lab.environment, outcomes, options.native)
    findings = diagnose(lab.environment, outcomes, lab.catalog)
    details = {"required": selection.required, "native": options.native}
    return Report(
        "matrix", not failure, failure or tally(outcomes), lab.environment, findings, outcomes, details=details
    )
