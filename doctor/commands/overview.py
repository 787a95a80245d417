"""``doctor``: the core matrix, its findings, and the path to use."""

from __future__ import annotations

from argparse import Namespace

from doctor import gates, paths
from doctor.commands import open_lab, select
from doctor.commands.matrix import tally
from doctor.findings import diagnose
from doctor.report import Path, Report
from matrix.environment import Environment
from probes.outcome import UNVERIFIED


def _verdict(chosen: Path | None, environment: Environment) -> str:
    if chosen is None:
        installed = any(info.installed for info in environment.backends.values())
        return "No path works here" if installed else "No path works here: no backend is installed"
    if chosen.status == UNVERIFIED:
        return f"{paths.describe(chosen)} converts, and cannot be run here"
    return f"Use {paths.describe(chosen)}"


def run(options: Namespace) -> Report:
    with open_lab(options) as lab:
        selection = select(lab, options, core=True)
        outcomes = lab.run(selection)
        chosen_cells = [outcome for outcome in outcomes if selection.filters.admit(*outcome.cell[:4])]
        admitted = paths.admitted(lab, chosen_cells, bool(options.op), options.native)
        considered, chosen = paths.choose(paths.with_timings(lab, admitted), selection.filters.backends_asked())
    failure = gates.failure(selection, lab.environment, outcomes, options.native)
    return Report(
        "doctor",
        ok=not failure and (chosen is not None or not considered),
        verdict=failure or (_verdict(chosen, lab.environment) if considered else tally(outcomes)),
        environment=lab.environment,
        findings=diagnose(lab.environment, outcomes, lab.catalog),
        cells=outcomes,
        paths=considered,
        chosen=chosen,
        details={"required": selection.required, "native": options.native},
    )
