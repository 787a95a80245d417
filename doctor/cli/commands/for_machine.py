"""``doctor --for`` and ``doctor matrix --for``: another machine's cells, as they were reported or declared."""

from argparse import Namespace

from doctor.cli.commands import filters_of, machine_of, open_session
from doctor.diagnosis import CELL_RULES, diagnose, gates
from doctor.evaluation import ranking
from doctor.report import Path, Report
from doctor.reports.summary import tally
from doctor.wording import listed, title_of
from matrix.errors import UsageError
from matrix.selection import Selection
from matrix.target_machine import TargetMachine, as_predicted
from probes.api.models import Target
from probes.api.outcome import Status


def _as_predicted(path: Path) -> Path:
    if path.status is Status.OK:
        return path._replace(status=Status.UNVERIFIED, reason=path.reason or "nothing known blocks it")
    return path


def _verdict(open_paths: list[Path], machine: TargetMachine) -> str:
    dtypes: dict[str, list[str]] = {}
    for path in open_paths:
        dtypes.setdefault(title_of(Target(*path[:3])), []).append(path.dtype)
    ways = "; ".join(f"{title} in {listed(names)}" for title, names in dtypes.items())
    return f"Nothing known blocks these {machine.where}: {ways}" if ways else f"No path would work {machine.where}"


def run(options: Namespace, core: bool) -> Report:
    with open_session(options) as session:  # its catalogue has the user's own ops
        machine = machine_of(options, session.catalog)
    assert machine
    selection = Selection(machine.catalog, filters_of(options), core, options.require)
    outcomes, environment = machine.run(selection), machine.environment
    if all(outcome.status is Status.SKIPPED for outcome in outcomes) and not options.require:
        raise UsageError(f"{machine.name} has no cell for these filters. It has cells for {listed(machine.backends)}.")
    failure = gates.failure(selection, environment, outcomes, options.native, machine.where)
    chosen_cells = [one for one in outcomes if selection.filters.admit(*one.cell[:4])] if core else []
    paths = ranking.admitted(machine, chosen_cells, bool(options.op), options.native)
    usable = [one for one in paths if ranking.usable(one, options.native) or one.status is Status.UNVERIFIED]
    cells = as_predicted(outcomes)
    report = Report(
        "doctor" if core else "matrix",
        ok=not failure and (bool(usable) or not paths),
        verdict=failure
        or (_verdict([one for one in usable if not one.runs_as] or usable, machine) if paths else tally(cells)),
        environment=environment._replace(backends={name: machine.backend(name) for name in machine.backends}),
        findings=diagnose(environment, outcomes, machine.catalog, CELL_RULES),
        cells=cells,
        paths=list(map(_as_predicted, paths)),
        details={**selection.details(cell.cell for cell in cells), "native": options.native},
    )
    return report.about(machine)
