"""What counts as right. Every threshold by which a model is accepted or rejected is here."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from matrix.errors import UsageError
from probes.api.trials import PERFECT, Fidelity, Trial

if TYPE_CHECKING:
    from doctor.models.model import Model
    from probes.api.models import Target

#: The least dB of a path that gives up no precision, whatever level was asked for.
EXACT_DB = 40.0
#: One edge case may be this much worse than the samples together.
_EDGE_SLACK_DB = 6.0
#: A model that is this far under the gate on the first few samples is not run on the others.
_EARLY_STOP_DB = 6.0
#: A conversion that is this much worse at other sizes than at its own, and under the cap, froze a size.
_FROZEN_DB, _FROZEN_CAP_DB = 15.0, 35.0
#: A runtime's own arithmetic may double the error of a result's weights, which costs this much.
_ARITHMETIC_DB = 3.0
#: Two replays of a package agree within the first figure. Above the second, float32's rounding decides.
_REPLAY_DB, _REPLAY_CAP_DB = 1.0, 60.0
#: With no gate, a result under this gets a warning.
NOISE_DB = 10.0


class Gate(NamedTuple):
    """The least fidelity that passes."""

    snr_db: float
    #: For logits: how often the top choice must be the original's.
    agreement: float

    def miss(self, found: Fidelity) -> str:
        """Why it does not pass, or nothing. A figure within its own error of the gate would miss on other inputs."""
        if found.mismatch:
            return found.describe()
        if found.snr_db < self.snr_db:
            return f"under {self.snr_db:.3g} dB"
        if found.agreement is not None and found.agreement < self.agreement:
            return f"top-1 agreement is {math.floor(100 * found.agreement)}%, under {self.agreement:.0%}"
        if found.snr_db - found.error_db < self.snr_db:
            return f"within its error (±{found.error_db:.1f}) of {self.snr_db:g} dB"
        return ""


LEVELS = {"strict": Gate(30.0, 0.95), "default": Gate(20.0, 0.95), "loose": Gate(15.0, 0.90)}
DEFAULT = LEVELS["default"]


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
    return LEVELS["loose" if snr_db < DEFAULT.snr_db else "default"]._replace(snr_db=snr_db)


def _is_exact(original: Model, target: Target) -> bool:
    full = target.dtype in ("float32", "float64") and not target.quantization
    return full and not (original.graph and original.graph.has_16_bit_values)


@dataclass(frozen=True)
class Criteria:
    """What a candidate is held to, under every command."""

    gate: Gate = DEFAULT
    #: The outputs that hold logits, beside any of that name.
    logits: tuple[str, ...] = ()
    #: A path that runs in another dtype than it says does not count as working.
    native: bool = False
    #: The dB that the result's weights are known to give. It is then held to that, if that is below the gate.
    promised_db: float | None = None
    #: Also reject it if it is much worse at other input sizes than at the one that it was converted with.
    same_at_every_size: bool = False

    @property
    def early_stop_db(self) -> float:
        return -PERFECT if self.promised_db is not None else self.gate.snr_db - _EARLY_STOP_DB

    def _gate_for(self, original: Model, target: Target, replayed: bool) -> Gate:
        if self.promised_db is not None and replayed:
            return Gate(min(self.promised_db, _REPLAY_CAP_DB) - _REPLAY_DB, 0.0)
        if self.promised_db is not None:
            return Gate(min(self.gate.snr_db, self.promised_db - _ARITHMETIC_DB), 0.0)
        return self.gate._replace(snr_db=max(self.gate.snr_db, EXACT_DB)) if _is_exact(original, target) else self.gate

    def miss(self, original: Model, target: Target, trial: Trial) -> str:
        """Why the results are not the original's, or nothing."""
        found, edge = trial.fidelity, trial.edge_fidelity
        if found is None:
            return ""
        gate = self._gate_for(original, target, trial.placement.replayed)
        if reason := gate.miss(found if self.promised_db is None else found._replace(error_db=0.0)):
            return reason
        if target.quantization:  # one call says little of it, and its float model has passed that call
            least = -PERFECT
        else:
            least = gate.snr_db if _is_exact(original, target) else min(gate.snr_db, found.snr_db - _EDGE_SLACK_DB)
        # After softmax the dB differ far more from call to call, so logits are not held to their first.
        if self.same_at_every_size and found.agreement is None:
            least = max(least, min(found.first_db - _FROZEN_DB, _FROZEN_CAP_DB))
        for other in (found, edge):
            if other and (other.mismatch or other.snr_db < least):
                return f"at another size or padding, {other.describe()}"
        return ""
