"""``doctor explain FILE``: from a pasted log to its causes and fixes."""

import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence

from doctor.cli.commands import open_session
from doctor.diagnosis.logs import cells, reading
from doctor.diagnosis.logs.clues import Clue
from doctor.diagnosis.logs.kinds import KINDS
from doctor.diagnosis.logs.ranking import Diagnosis, weigh, with_releases
from doctor.diagnosis.logs.scanning import Scan
from doctor.report import Report
from doctor.wording import count
from matrix.catalog import Catalog

_SCOPE = (
    "It knows errors from converting, compiling, quantizing and running models. `doctor` examines this environment."
)


def _add_cells(report: Report, options: Namespace, diagnoses: Sequence[Diagnosis], clues: Mapping[str, Clue]) -> None:
    catalog = Catalog(not options.no_cache)
    named = [cells.resolve(diagnosis.named, catalog) for diagnosis in diagnoses]
    findings = [with_releases(one.finding, own, clues) for one, own in zip(diagnoses, named, strict=True)]
    report.findings = findings
    if options.no_run or not (any(named) or options.python):
        return
    with open_session(options) as session:
        report.cells = session.outcomes(list(dict.fromkeys(cell for own in named for cell in own)))
    report.environment = session.environment
    outcomes = {outcome.cell: outcome for outcome in report.cells}
    for position, own in enumerate(named):
        ran = cells.describe([outcomes[cell] for cell in own], session.environment)
        findings[position] = findings[position]._replace(ran=ran, evidence=[cell.id for cell in own])


def run(options: Namespace) -> Report:
    if options.log == "-" and sys.stdin and sys.stdin.isatty():
        print(f"Paste the log, then press {'Ctrl-Z, Enter' if sys.platform == 'win32' else 'Ctrl-D'}.", file=sys.stderr)
    scan = Scan(KINDS).read(reading.pieces(options.log))
    diagnoses = weigh(KINDS, {name: list(found.values()) for name, found in scan.sightings.items()}, scan.clues)
    nothing = "The log is empty, so nothing was recognised" if scan.is_blank else "Nothing was recognised in the log"
    verdict = f"{count(len(diagnoses), 'problem')} recognised in the log" if diagnoses else nothing
    if diagnoses and not any(diagnosis.is_known for diagnosis in diagnoses):
        verdict = "No known error is in the log, so its cause is a guess"
    findings, notes = [diagnosis.finding for diagnosis in diagnoses], [] if diagnoses else [_SCOPE]
    report = Report("explain", bool(diagnoses), verdict, findings=findings, details={"notes": notes})
    if options.python or any(diagnosis.named for diagnosis in diagnoses):
        _add_cells(report, options, diagnoses, scan.clues)
    return report
