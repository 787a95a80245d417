"""``doctor matrix``: any part of the whole matrix."""

from argparse import Namespace

from doctor.cli.commands import open_session, select
from doctor.diagnosis import diagnose, gates
from doctor.report import Report
from doctor.reports.summary import tally


def run(options: Namespace) -> Report:
    if options.machine is not None:
        from doctor.cli.commands import for_machine

        return for_machine.run(options, core=False)
    with open_session(options) as session:
        selection = select(session, options, core=False)
        outcomes = session.run(selection)
    failure = gates.failure(selection, session.environment, outcomes, options.native)
    findings = diagnose(session.environment, outcomes, session.catalog)
    details = {**selection.details(outcome.cell for outcome in outcomes), "native": options.native}
    verdict = failure or tally(outcomes)
    return Report("matrix", not failure, verdict, session.environment, findings, outcomes, details=details)
