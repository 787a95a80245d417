"""``supports`` and ``require``: answers from the cells. With a warm cache, not even numpy is imported."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from doctor import config
from doctor.report import Finding, Severity
from doctor.wording import count, gist, listed, place
from matrix.errors import UsageError
from matrix.selection import checked, is_glob, named_cell
from matrix.session import Session, Settings
from probes.api.outcome import Cell, Outcome
from probes.backends import BACKENDS


@dataclass(frozen=True, repr=False)
class Answer(Outcome):
    """An outcome that is true by the rule that was asked for."""

    native: bool = False

    def __bool__(self) -> bool:
        return self.works(self.native)

    def __repr__(self) -> str:
        from doctor.privacy import scrubber
        from doctor.reports.text import printable

        how = f" as {self.runs_as}" if self.runs_as else ""
        why = f": {gist(self.message).rstrip('.')}" if self.message else ""
        fallback = f" Fix: {self.fallback.summary} (checked)." if self.fallback and self.fallback.verified else ""
        return printable(scrubber()(f"{self.cell.id} is {self.status}{how}{why}.{fallback}"))


def family(device: object) -> str:
    """The cells run on the first device of a kind, which stands for ``cuda:1`` too."""
    return re.sub(r":\d+$", "", str(device))


def _open_session() -> Session:
    return Session(Settings(jobs=1, probes=config.probe_files()))


def _cell(session: Session, op: str, dtype: object, backend: str, device: object) -> Cell:
    if dtype is None and not is_glob(f"{op}{backend}"):
        offered = session.catalog.support(
            checked("op", str(op).partition("@")[0], session.catalog), checked("backend", backend, session.catalog)
        )["dtypes"]
        dtype = offered[0] if offered and "float32" not in offered else None
    return named_cell(session.catalog, backend, family(device), "float32" if dtype is None else dtype, op)


def _outcomes(session: Session, cells: Sequence[Cell]) -> list[Outcome]:
    """Where the import is all the cost, the core ops run too, so that the script's next question is answered."""
    found, spec = session.outcomes(cells), BACKENDS[cells[0].backend]
    if not (found[0].cached or cells[0].mode) and sum(spec.import_seconds.values()) > 1000 * spec.cell_seconds:
        core = [cells[0]._replace(op=op) for op in session.catalog.core if not session.catalog.is_scenario(op)]
        session.outcomes([cell for cell in core if session.catalog.has(cell)])
    return found


def supports(
    op: str, dtype: object = None, backend: str = "torch", device: object = "cpu", *, native: bool = False
) -> Outcome:
    """Run one op in a worker, or recall how it went. The outcome is true if the op works.

    ``op`` may be its name in torch or ONNX, and may end in a mode, as in ``conv2d@backward``.
    ``dtype`` is float32 unless named. With ``native``, an op that runs in another dtype does not count.
    """
    with _open_session() as session:
        (outcome,) = _outcomes(session, [_cell(session, op, dtype, backend, device)])
    return Answer(**vars(outcome), native=native)


def absence(session: Session, backend: str, device: str, problem: str = "") -> list[Finding]:
    """Why this backend or device cannot be used, or nothing if it can."""
    from doctor.diagnosis import diagnose

    info = session.backend(backend)
    if not (problem := problem or info.why_unavailable(device)):
        return []
    about_stack = diagnose(session.environment, [], session.catalog)
    known = [one._replace(severity=Severity.ERROR) for one in about_stack]
    usable = [place(one.name) for one in info.devices if not one.problem]
    fix = f"Use {listed(usable, 'or')} (checked)." if usable else "Use another backend."
    title = f"{BACKENDS[backend].title} cannot use {place(device)} here"
    return known or [Finding("device-unavailable", Severity.ERROR, title, f"{gist(problem).rstrip('.')}.", fix)]


def _why(session: Session, unmet: Sequence[Outcome]) -> list[Finding]:
    from doctor.diagnosis import diagnose

    found = [
        finding._replace(severity=Severity.ERROR) if finding.evidence else finding
        for finding in diagnose(session.environment, unmet, session.catalog)
        if finding.evidence or finding.id.startswith("torch-")
    ]
    explained = {cell for finding in found for cell in finding.evidence}
    rest = [outcome for outcome in unmet if outcome.cell.id not in explained]
    if absent := absence(session, unmet[0].cell.backend, unmet[0].cell.device):
        return absent
    for outcome in rest:
        title, fix = f"{outcome.cell.id} is {outcome.status}", "Use another backend, or a machine on which it runs."
        finding = Finding(f"op-{outcome.status}", Severity.ERROR, title, gist(outcome.message), fix)
        found.append(finding._replace(evidence=[outcome.cell.id]))
    return found


def require(
    *ops: str, dtype: object = None, backend: str = "torch", device: object = "cpu", native: bool = False
) -> None:
    """Raise ``Incompatible``, with the cause and the fix, unless all these ops work."""
    ops = tuple(op for given in ops for op in (given if isinstance(given, list | tuple | set) else [given]))
    if not ops:
        raise UsageError("name at least one op")
    with _open_session() as session:
        outcomes = _outcomes(session, list(dict.fromkeys(_cell(session, op, dtype, backend, device) for op in ops)))
        if not (unmet := [outcome for outcome in outcomes if not outcome.works(native)]):
            return
        findings = _why(session, unmet)
    from doctor.reports.result import Result

    cell = unmet[0].cell
    verdict = (
        f"{BACKENDS[cell.backend].title} on {place(cell.device)} lacks {count(len(unmet), 'required op')}"
        f" in {cell.dtype}: {listed(outcome.cell.op for outcome in unmet)}"
    )
    Result("require", False, verdict, session.environment, findings, outcomes).require()
