"""``doctor matrix``: any part of the whole matrix."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from doctor import gates
from doctor.commands import open_lab, select
from doctor.findings import diagnose
from doctor.report import Report
from doctor.reports.summary import counts
from doctor.wording import count
from probes.outcome import Outcome


def tally(outcomes: Sequence[Outcome]) -> str:
    return f"{count(len(outcomes), 'cell')}: {counts(outcome.status for outcome in outcomes)}"


def run(options: Namespace) -> Report:
    with open_lab(options) as lab:
        selection = select(lab, options, core=False)
        outcomes = lab.run(selection)
    failure = gates.failure(selection, lab.environment, outcomes, options.native)
    findings = diagnose(lab.environment, outcomes, lab.catalog)
    details = {"required": selection.required, "native": options.native}
    return Report(
        "matrix", not failure, failure or tally(outcomes), lab.environment, findings, outcomes, details=details
    )
