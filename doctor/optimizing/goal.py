"""What the user asks of an optimization."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from matrix.errors import UsageError
from probes.models import PERFECT

if TYPE_CHECKING:
    from probes.models.fidelity import Fidelity


class Gate(NamedTuple):
    """The least fidelity that counts as right."""

    snr_db: float
    #: For logits: how often the top choice must be the original's.
    agreement: float

    def miss(self, found: Fidelity) -> str:
        """Why it does not pass, or nothing."""
        if found.fault:
            return found.describe()
        if found.snr_db < self.snr_db:
            return f"under {self.snr_db:g} dB"
        if found.agreement is not None and found.agreement < self.agreement:
            return f"top-1 agreement is {math.floor(100 * found.agreement)}%, under {self.agreement:.0%}"
        return ""


LEVELS = {"strict": Gate(30.0, 0.95), "default": Gate(20.0, 0.95), "loose": Gate(15.0, 0.90)}


def gate_of(fidelity: str | float | None) -> Gate:
    text = str("default" if fidelity is None else fidelity).strip().lower()
    if text in LEVELS:
        return LEVELS[text]
    try:
        snr_db = float(text.removesuffix("db"))
    except ValueError:
        snr_db = math.nan
    if not 0 < snr_db <= PERFECT:
        raise UsageError(f"'{fidelity}' is not {', '.join(LEVELS)} or a number of dB above 0 and up to {PERFECT:g}.")
    return LEVELS["loose" if snr_db < LEVELS["default"].snr_db else "default"]._replace(snr_db=snr_db)


class Goal(NamedTuple):
    #: ``speed`` or ``size``.
    aim: str = "speed"
    #: None if the user named no level.
    fidelity: str | float | None = None
    #: Core ML only: the average bits for a weight, and the oldest system to run on.
    bits: float | None = None
    target: str | None = None
    native: bool = False
    dry_run: bool = False

    @property
    def gate(self) -> Gate:
        return gate_of(self.fidelity)

    def to_json(self) -> dict[str, Any]:
        """A budget of bits brings no gate by itself."""
        gated = self.fidelity is not None or not self.bits
        return {"aim": self.aim, "bits": self.bits, **(self.gate._asdict() if gated else dict.fromkeys(Gate._fields))}
