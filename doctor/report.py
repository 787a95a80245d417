"""The one result model that every command returns and every format shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from doctor import __version__
from doctor.privacy import scrubbed
from matrix.environment import Environment
from probes.api.faults import SourceLine
from probes.api.outcome import Basis, Outcome, Status, Word

if TYPE_CHECKING:
    from matrix.target_machine import TargetMachine

SCHEMA = 1


class Severity(Word):
    """How much a finding matters, the gravest first."""

    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


class Finding(NamedTuple):
    """A problem in a person's words. ``command`` is the part of the fix that is typed, if any."""

    id: str
    severity: Severity
    title: str
    cause: str
    fix: str
    command: str = ""
    nodes: Sequence[str] = ()
    #: The ids of the cells, or of the paths, that show it.
    evidence: Sequence[str] = ()
    #: From a log: the lines that show it, each with its number.
    log: Sequence[tuple[int, str]] = ()
    #: What is likely and not shown, and what running its cells here gave. The JSON form's cause has both.
    guess: str = ""
    ran: str = ""
    #: The user's own lines, nearest to the fault first.
    where: Sequence[SourceLine] = ()

    def to_json(self) -> dict[str, Any]:
        cause = [self.cause, self.guess and f"Guess: {self.guess}", self.ran and f"Here: {self.ran}"]
        return {
            **self._asdict(),
            "cause": "\n".join(filter(None, cause)),
            "fix": f"{self.fix}\n{self.command}".strip(),
            "log": [{"line": number, "text": text} for number, text in self.log],
            "where": [line._asdict() for line in self.where],
        }


class Path(NamedTuple):
    """A way to run a whole model, and how it fared."""

    backend: str
    device: str
    dtype: str
    status: Status
    reason: str = ""
    runs_as: str | None = None
    milliseconds: float | None = None
    snr_db: float | None = None
    #: Lines of Python that load the model this way.
    code: str = ""
    #: The part of a pipeline that it is for.
    component: str = ""
    #: Tells apart the ways to one dtype, such as ``weights`` and ``dynamic`` for int8.
    variant: str = ""
    #: Further fields of its JSON form: what ``optimize`` measured.
    measured: Mapping[str, Any] | None = None
    #: The task's metrics by name, each with its ``result``, and with labels the ``original``'s too.
    metrics: Mapping[str, Mapping[str, float]] = {}
    basis: Basis = Basis.RAN

    @property
    def target_id(self) -> str:
        return f"{self.backend}/{self.device}/{self.dtype}"

    @property
    def id(self) -> str:
        return f"{self.component}:{self.target_id}#{self.variant}".lstrip(":").rstrip("#")

    def to_json(self) -> dict[str, Any]:
        fields = self._asdict()
        measured = fields.pop("measured")
        return {"id": self.id, **fields, **(measured or {})}


@dataclass
class Report:
    """All that a command has to say."""

    command: str
    #: What was asked for works. It decides between exit status 0 and 1.
    ok: bool
    verdict: str
    environment: Environment | None = None
    findings: Sequence[Finding] = ()
    cells: Sequence[Outcome] = ()
    paths: Sequence[Path] = ()
    chosen: Path | None = None
    #: Further fields of the document, which belong to the command.
    details: dict[str, Any] = field(default_factory=dict)

    def about(self, machine: "TargetMachine") -> "Report":
        """As an answer for a machine that is not here."""
        from matrix.target_machine import as_predicted

        self.cells, self.paths = as_predicted(self.cells), [path._replace(basis=machine.basis) for path in self.paths]
        self.details.update(machine=machine.to_json(), notes=[machine.describe(), *self.details.get("notes", ())])
        return self

    def document(self) -> dict[str, Any]:
        """The JSON form, fit to be posted in public. Every other format is drawn from it."""
        by_severity = sorted(self.findings, key=lambda finding: list(Severity).index(finding.severity))
        document: dict[str, Any] = scrubbed(
            {
                "schema": SCHEMA,
                "optdoctor": __version__,
                "command": self.command,
                "ok": self.ok,
                "verdict": self.verdict,
                "environment": self.environment and self.environment.to_json(),
                "findings": [finding.to_json() for finding in by_severity],
                "cells": [cell.to_json() for cell in self.cells],
                "paths": [path.to_json() for path in self.paths],
                "chosen": self.chosen and self.chosen.to_json(),
                **self.details,
            }
        )
        return document
