"""One built model, and how it fared."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from doctor.checking.faults import Fault
from doctor.optimizing.track import Entrant, Pace
from doctor.report import Path
from probes.models.fidelity import Fidelity
from probes.outcome import EMULATED, OK


def size_of(folder: str) -> int:
    return sum(os.path.getsize(os.path.join(root, name)) for root, _, names in os.walk(folder) for name in names)


@dataclass(eq=False)
class Candidate:
    path: Path
    #: Its file is alone in a folder, but for its weights.
    entrant: Entrant = field(default_factory=dict)
    #: How it was made.
    steps: Sequence[str] = ()
    repairs: dict[str, list[str]] = field(default_factory=dict)
    faults: Sequence[Fault] = ()
    size: int = 0
    fidelity: Fidelity | None = None
    pace: Pace | None = None

    @property
    def passes(self) -> bool:
        return self.path.status in (OK, EMULATED) and self.fidelity is not None

    @property
    def speedup(self) -> float:
        return self.pace.speedup if self.pace else 0.0

    @property
    def milliseconds(self) -> float:
        return self.pace.best if self.pace else float("inf")

    def fail(self, status: str, reason: str) -> Candidate:
        self.path = self.path._replace(status=status, reason=reason)
        return self

    def reported(self, reason: str = "") -> Path:
        found, pace = self.fidelity, self.pace
        measured = {
            "speedup": pace and round(pace.speedup, 3),
            "spread": pace and round(pace.spread, 3),
            "size_bytes": self.size or None,
            "snr_error_db": found and round(found.error_db, 1),
            "agreement": found and found.agreement and round(found.agreement, 4),
            "verified_calls": found and found.calls,
            "steps": list(self.steps),
        }
        return self.path._replace(
            reason="; ".join(filter(None, (self.path.reason or reason, ", ".join(self.steps)))),
            milliseconds=pace and float(f"{pace.milliseconds:.4g}"),
            snr_db=found and round(found.snr_db, 1),
            measured=measured,
        )
