"""``doctor explain FILE``: from a pasted log to its causes and fixes."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence

from doctor.commands import open_lab
from doctor.explaining import cells, reading
from doctor.explaining.clues import Clue
from doctor.explaining.kinds import KINDS
from doctor.explaining.scanning import Scan
from doctor.explaining.weighing import Diagnosis, weigh, with_releases
from doctor.report import Report
from doctor.wording import count
from matrix.catalog import Catalog

_SCOPE = "It knows errors of torch, ONNX Runtime, OpenVINO, NNCF and Core ML. `doctor` examines this environment."


def _add_cells(report: Report, options: Namespace, diagnoses: Sequence[Diagnosis], clues: Mapping[str, Clue]) -> None:
    catalog = Catalog(not options.no_cache)
    named = [cells.resolve(diagnosis.named, catalog) for diagnosis in diagnoses]
    report.findings = [with_releases(one.finding, own, clues) for one, own in zip(diagnoses, named, strict=True)]
    if options.no_run or not (any(named) or options.python):
        return
    with open_lab(options) as lab:
        report.cells = lab.outcomes(list(dict.fromkeys(cell for own in named for cell in own)))
    report.environment = lab.environment
    outcomes = {outcome.cell: outcome for outcome in report.cells}
    report.findings = [
        finding._replace(
            ran=cells.describe([outcomes[cell] for cell in own], lab.environment), evidence=[cell.id for cell in own]
        )
        for finding, own in zip(report.findings, named, strict=True)
    ]


def run(options: Namespace) -> Report:
    if options.log == "-" and sys.stdin and sys.stdin.isatty():
        print(f"Paste the log, then press {'Ctrl-Z, Enter' if sys.platform == 'win32' else 'Ctrl-D'}.", file=sys.stderr)
    scan = Scan(KINDS).read(reading.pieces(options.log))
    diagnoses = weigh(KINDS, {name: list(found.values()) for name, found in scan.sightings.items()}, scan.clues)
    nothing = "The log is empty, so nothing was recognised" if scan.is_blank else "Nothing was recognised in the log"
    report = Report(
        "explain",
        bool(diagnoses),
        f"{count(len(diagnoses), 'problem')} recognised in the log" if diagnoses else nothing,
        findings=[diagnosis.finding for diagnosis in diagnoses],
        details={"notes": [] if diagnoses else [_SCOPE]},
    )
    if options.python or any(diagnosis.named for diagnosis in diagnoses):
        _add_cells(report, options, diagnoses, scan.clues)
    return report
