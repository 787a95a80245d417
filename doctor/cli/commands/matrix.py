"""``doctor matrix``: any part of the whole matrix."""

from argparse import Namespace
from collections.abc import Sequence

from doctor.cli.commands import open_session, select
from doctor.diagnosis import diagnose, gates
from doctor.report import Report
from doctor.reports.summary import counts
from doctor.wording import count
from probes.api.outcome import Outcome


def tally(outcomes: Sequence[Outcome]) -> str:
    return f"{count(len(outcomes), 'cell')}: {counts(outcome.status for outcome in outcomes)}"


def run(options: Namespace) -> Report:
    with open_session(options) as session:
        selection = select(session, options, core=False)
        outcomes = session.run(selection)
    failure = gates.failure(selection, session.environment, outcomes, options.native)
    findings = diagnose(session.environment, outcomes, session.catalog)
    details = {**selection.details(outcome.cell for outcome in outcomes), "native": options.native}
    verdict = failure or tally(outcomes)
    return Report("matrix", not failure, verdict, session.environment, findings, outcomes, details=details)
