"""What counts as right. The gates are here, and how the figures are measured is in ``probes.runtime.fidelity``."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from doctor.models.dataset import MOST_INPUTS
from doctor.models.spec import function_named
from doctor.wording import title_of_metric
from matrix.errors import UsageError
from probes.api.behaviour import TRACE_DB
from probes.api.models import QUANTIZED
from probes.api.trials import PERFECT, Corner, Fidelity, Sample, Trial, Weakest

if TYPE_CHECKING:
    from doctor.models.model import Model
    from probes.api.models import Target

#: The least dB of a path that gives up no precision, whatever level was asked for.
EXACT_DB = 40.0
#: The least share of such a path's integers that is equal.
_EXACT_EQUAL = 0.999
#: On a path that gives up precision, one call may be this much worse than all of them must be together.
_CALL_SLACK_DB = 6.0
#: A quantized model loses more on an edge case, which is unlike the inputs that it was fitted to.
_QUANTIZED_EDGE_SLACK_DB = 12.0
#: A model that is this far under the gate on the first few samples, and mere noise, is not run on the others.
_EARLY_STOP_DB = 6.0
#: A conversion that is this much worse at other sizes than at its own, and under the cap, froze a size.
_FROZEN_DB, _FROZEN_CAP_DB = 15.0, 35.0
#: A runtime's own arithmetic may double the error of a result's weights, which costs this much.
_ARITHMETIC_DB = 3.0
#: It may also change this share of its integers.
_FEWER_EQUAL = 0.1
#: Two replays of a package agree within the first figure. Above the second, float32's rounding decides.
_REPLAY_DB, _REPLAY_CAP_DB = 1.0, 60.0
#: With no gate, a result under this gets a warning.
NOISE_DB = 10.0
#: A drop of exactly the limit passes, whatever floats make of it.
_ROUNDING = 1e-9
#: So many inputs are taken that a fault of the allowed rate strikes this many, down to that rate.
_EXPECTED_FAULTS, SMALLEST_DROP = 4, 0.002


class Miss(NamedTuple):
    """Why a trial does not pass, with a call and an output that show it."""

    reason: str
    sample: Sample
    output: str
    #: The dB that it was held to.
    least_db: float


class Gate(NamedTuple):
    """The least fidelity that passes."""

    snr_db: float
    #: How often the top choice of logits, and how many integers, must be the original's.
    agreement: float

    def miss(self, found: Fidelity, slack_db: float = _CALL_SLACK_DB) -> str:
        """Why it does not pass, or nothing. A figure within its own error of the gate would miss on other inputs."""
        if found.mismatch:
            return found.describe()
        if found.judged_db < self.snr_db:
            return f"under {self.snr_db:.3g} dB"
        if found.agreement is not None and found.agreement < self.agreement:
            return f"top-1 agreement is {math.floor(100 * found.agreement)}%, under {self.agreement:.0%}"
        if found.equal is not None and found.equal < self.agreement:
            return _unequal(found)
        if found.weakest_part.snr_db < self.snr_db:
            return found.weakest_part.describe()
        if found.weakest_call.snr_db < self.snr_db - slack_db:
            return f"on one call, {found.weakest_call.describe()}"
        if found.judged_db - found.error_db < self.snr_db:
            return f"within its error (±{found.error_db:.1f}) of {self.snr_db:g} dB"
        if found.agreement is not None and max(found.agreement - found.agreement_error, 0.0) < self.agreement:
            measured = f"top-1 agreement is {found.agreement:.0%}"
            return f"{measured}, within its error (±{found.agreement_error:.0%}) of {self.agreement:.0%}"
        return ""

    def shortfall_db(self, found: Fidelity) -> float:
        """How many dB it lacks where it lacks the most. Negative if it has some to spare everywhere."""
        weakest = found.weakest_part.snr_db, found.weakest_call.snr_db + _CALL_SLACK_DB
        return self.snr_db - min(found.judged_db - found.error_db, *weakest)


def _unequal(found: Fidelity) -> str:
    return f"only {math.floor(1000 * (found.equal or 0)) / 10:g}% of output '{found.least_equal}' is equal"


def _to_blame(found: Fidelity, least_db: float) -> str:
    """The output that shows a miss best."""
    weakest = min(found.weakest_call, found.weakest_part)
    return (
        found.least_equal if weakest.snr_db >= least_db and found.equal is not None else weakest.output or found.output
    )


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


def drop_of(max_drop: str | float) -> float:
    text = str(max_drop).strip()
    try:
        drop = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        drop = math.nan
    if not 0 <= drop < math.inf:
        raise UsageError(f"'{max_drop}' is not a drop in the metric, such as 0.01 or 1%.")
    return drop


def is_exact(original: Model, target: Target) -> bool:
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
    #: Likewise, the share of its integers that is known to be equal.
    promised_equal: float | None = None
    #: Also reject it if it is much worse at other input sizes than at the one that it was converted with.
    same_at_every_size: bool = False
    #: The ``expected`` of each call on which a trace is wrong, however slightly. An export must not share that error.
    frozen_calls: tuple[str, ...] = ()
    #: How much of the task's metric a result may lose.
    max_drop: float | None = None
    #: The user's own metric: a file or module, and a function in it.
    metric: tuple[str, str] | None = None
    #: The metric stands in for the gate, on a path that gives up precision.
    drop_replaces_gate: bool = False
    #: Another tool made the model, and may have given up precision whatever its dtype is, as by pruning.
    may_be_lossy: bool = False

    @property
    def is_scored(self) -> bool:
        """The user asked for a metric."""
        return self.max_drop is not None or self.metric is not None

    @property
    def inputs_needed(self) -> int:
        """How many inputs a command takes at least, if the user has them."""
        if self.max_drop is None:
            return MOST_INPUTS if self.metric else 0
        return max(math.ceil(_EXPECTED_FAULTS / max(self.max_drop, SMALLEST_DROP)), MOST_INPUTS)

    @property
    def early_stop_db(self) -> float:
        spares_none = self.promised_db is not None or self.drop_replaces_gate
        return -PERFECT if spares_none else min(self.gate.snr_db - _EARLY_STOP_DB, NOISE_DB)

    def _miss_on_metric(self, trial: Trial) -> str:
        """A drop within its own error of the limit would miss on other inputs."""
        if self.max_drop is None or trial.scores is None:
            return ""
        if not trial.scores or trial.scores[0].cannot_gate:
            return f"no metric can be measured: {trial.why_unscored or 'it finds nothing to compare'}"
        # Without labels every comparison counts: an embedding may keep its neighbours and yet point elsewhere.
        compares = trial.scores[0].original is None
        for score in [one for one in trial.scores if one.original is None] if compares else trial.scores[:1]:
            worse = f"{title_of_metric(score.name)} is worse by {score.drop:.3f}"
            if score.drop > self.max_drop + _ROUNDING:
                return f"{worse}, over {self.max_drop:g}"
            if score.drop + score.drop_error > self.max_drop + _ROUNDING:
                return (
                    f"{worse}, within its error (±{score.drop_error:.3f}) of {self.max_drop:g}; more inputs would tell"
                )
        return ""

    def is_exact(self, original: Model, target: Target) -> bool:
        """Whether the path is held to giving up nothing."""
        return is_exact(original, target) and not (self.may_be_lossy and self.drop_replaces_gate)

    def _goes_by_metric(self, target_is_exact: bool, trial: Trial) -> bool:
        return self.drop_replaces_gate and not target_is_exact and trial.scores is not None

    def _gate_for(self, target_is_exact: bool, trial: Trial) -> Gate:
        if self._goes_by_metric(target_is_exact, trial):
            return Gate(min(self.gate.snr_db, trial.fidelity.judged_db if trial.fidelity else PERFECT), 0.0)
        gate = self.gate._replace(snr_db=max(self.gate.snr_db, EXACT_DB)) if target_is_exact else self.gate
        if self.promised_db is None:
            return gate
        equal = max((self.promised_equal or 0) - _FEWER_EQUAL, 0)
        if trial.placement.replayed:
            return Gate(min(self.promised_db, _REPLAY_CAP_DB) - _REPLAY_DB, equal)
        return Gate(min(gate.snr_db, self.promised_db - _ARITHMETIC_DB), equal)

    def _least_on_edge_case(self, target: Target, exact: bool, gate: Gate, usual: Fidelity, sample: Sample) -> float:
        if self.promised_db is not None:
            return -PERFECT
        if exact:
            return TRACE_DB if sample.expected in self.frozen_calls else EXACT_DB
        if target.quantization or target.dtype in QUANTIZED:
            return gate.snr_db - _QUANTIZED_EDGE_SLACK_DB
        least = min(gate.snr_db, (gate.snr_db if sample.stress else usual.judged_db) - _CALL_SLACK_DB)
        return least if sample.stress else max(least, self._least_at_other_sizes(usual))

    def _least_beside_metric(self, gate: Gate, sample: Sample) -> float:
        """An edge case has no metric. It must only show that no size or branch was frozen."""
        if sample.expected in self.frozen_calls:
            return gate.snr_db - _CALL_SLACK_DB
        return -PERFECT if sample.stress and not sample.resized else gate.snr_db - _QUANTIZED_EDGE_SLACK_DB

    def _least_at_other_sizes(self, usual: Fidelity) -> float:
        """After softmax the dB differ far more from call to call, so logits are not held to their first."""
        is_held = self.same_at_every_size and usual.agreement is None and not usual.excused_db
        return min(usual.first_db - _FROZEN_DB, _FROZEN_CAP_DB) if is_held else -PERFECT

    def _miss_on_samples(self, exact: bool, gate: Gate, found: Fidelity) -> str:
        if self.promised_db is not None:  # the promise is of the figure over all calls
            return gate.miss(
                found._replace(error_db=0.0, agreement=None, weakest_call=Weakest(), weakest_part=Weakest())
            )
        if reason := gate.miss(found, gate.snr_db - EXACT_DB if exact else _CALL_SLACK_DB):
            return reason
        if exact and found.equal is not None and found.equal < _EXACT_EQUAL:
            return _unequal(found)
        return f"at another size, {found.describe()}" if found.judged_db < self._least_at_other_sizes(found) else ""

    def miss(self, original: Model, target: Target, trial: Trial) -> Miss | None:
        """None if the results are the original's, or if there was nothing to compare with."""
        if (found := trial.fidelity) is None:
            return None
        exact = self.is_exact(original, target)
        gate = self._gate_for(exact, trial)
        broken = found.describe() if found.mismatch else ""
        in_db = broken if self._goes_by_metric(exact, trial) else self._miss_on_samples(exact, gate, found)
        if reason := in_db or self._miss_on_metric(trial):
            return Miss(reason, trial.compared[found.weakest_call.call], _to_blame(found, gate.snr_db), gate.snr_db)
        return next((miss for miss in self._edge_misses(original, target, trial) if not miss.sample.corner), None)

    def corners_missed(self, original: Model, target: Target, trial: Trial) -> list[Corner]:
        return [miss.sample.corner for miss in self._edge_misses(original, target, trial) if miss.sample.corner]

    def _edge_misses(self, original: Model, target: Target, trial: Trial) -> Iterator[Miss]:
        exact = self.is_exact(original, target)
        gate = self._gate_for(exact, trial)
        for sample, edge in trial.edge_cases:
            least = self._least_on_edge_case(target, exact, gate, trial.fidelity or edge, sample)
            if self._goes_by_metric(exact, trial):
                least = self._least_beside_metric(gate, sample)
            which = sample.stress or ("at another size" if sample.resized else "with padding on the left")
            weakest = min(edge.weakest_call, edge.weakest_part) if exact else edge.weakest_call
            if edge.mismatch or weakest.snr_db < least:
                yield Miss(f"{which}, {weakest.describe()}", sample, weakest.output, least)
            elif exact and edge.equal is not None and edge.equal < _EXACT_EQUAL:
                yield Miss(f"{which}, {_unequal(edge)}", sample, edge.least_equal, least)

    def unproven(self, original: Model, target: Target, trial: Trial) -> str:
        """Why a trial with no miss is still no pass, or nothing."""
        exact = self.is_exact(original, target)
        if (found := trial.fidelity) is None or self._goes_by_metric(exact, trial):
            return ""
        if self.max_drop is not None and trial.scores is None and not exact:
            return "its metric is measured only once it is built, as by `doctor optimize`"
        edges = [edge for _, edge in trial.edge_cases]
        empty = [name for name in found.empty if all(name in edge.empty for edge in edges)]
        has_values = any(one.calls for one in (found, *edges))
        is_narrowed = bool(target.quantization) or target.dtype != original.dtype
        if empty and (is_narrowed or not has_values):
            return f"output '{empty[0]}' is empty or NaN on every call"
        if is_narrowed and original.is_random and found.equal is None and found.snr_db < self.gate.snr_db:
            return f"the model's own randomness hides whether it keeps {self.gate.snr_db:g} dB"
        return ""


def criteria_for(
    fidelity: str | float | None, logits: Sequence[str], native: bool, max_drop: str | float | None, metric: str | None
) -> Criteria:
    """From the flags. With both ``fidelity`` and ``max_drop``, a result is held to both."""
    function = function_named(os.path.expanduser(metric)) if metric else None
    if metric and not function:
        raise UsageError(f"--metric takes FILE.py:FUNCTION, and got '{metric}'. The task's own metrics need no flag.")
    drop = None if max_drop is None else drop_of(max_drop)
    replaces = drop is not None and fidelity is None
    return Criteria(
        gate_of(fidelity), tuple(logits), native, max_drop=drop, metric=function, drop_replaces_gate=replaces
    )
