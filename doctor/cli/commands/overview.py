"""``doctor``: the core matrix, its findings, and the path to use."""

from argparse import Namespace

from doctor.cli.commands import open_session, select
from doctor.diagnosis import diagnose, gates
from doctor.evaluation import ranking
from doctor.report import Path, Report
from doctor.reports.summary import tally
from matrix.environment import Environment
from probes.api.outcome import Status


def _verdict(chosen: Path | None, paths: list[Path], environment: Environment) -> str:
    if chosen is None:
        installed = any(info.installed for info in environment.backends.values())
        return "No path works here" if installed else "No path works here: no backend is installed"
    if chosen.status == Status.UNVERIFIED:
        return f"{ranking.describe(chosen)} converts, and cannot be run here"
    return "; ".join([f"Use {ranking.describe(chosen)}", *ranking.exceptions(paths, chosen)])


def run(options: Namespace) -> Report:
    if options.machine is not None:
        from doctor.cli.commands import for_machine

        return for_machine.run(options, core=True)
    with open_session(options) as session:
        selection = select(session, options, core=True)
        outcomes = session.run(selection)
        chosen_cells = [outcome for outcome in outcomes if selection.filters.admit(*outcome.cell[:4])]
        admitted = ranking.admitted(session, chosen_cells, bool(options.op), options.native)
        considered, chosen = ranking.choose(ranking.with_timings(session, admitted), selection.filters.backends_asked())
    failure = gates.failure(selection, session.environment, outcomes, options.native)
    return Report(
        "doctor",
        ok=not failure and (chosen is not None or not considered),
        verdict=failure or (_verdict(chosen, considered, session.environment) if considered else tally(outcomes)),
        environment=session.environment,
        findings=diagnose(session.environment, outcomes, session.catalog),
        cells=outcomes,
        paths=considered,
        chosen=chosen,
        details={**selection.details(outcome.cell for outcome in outcomes), "native": options.native},
    )
