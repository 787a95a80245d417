"""What a model gives and how long it takes now, in the terms of a baseline."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from doctor.evaluation.baseline import RecordedCall, RelativeTime, recorded_call
from doctor.evaluation.benchmark import against_workload
from doctor.evaluation.criteria import Criteria, Gate
from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.evaluator import Evaluator
from probes.api.errors import refusal
from probes.api.models import Target
from probes.api.trials import PERFECT, Sample, Trial, TrialRequest
from probes.runtime import fidelity, noise_floor, npz

_MOST_CALLS = 16
#: A call that is quicker than this is mostly the runtime's own overhead, and is held against that.
_OVERHEAD_MILLISECONDS = 0.3


class Drift(NamedTuple):
    snr_db: float
    #: Why it is too far, if it is.
    miss: str


class ModelRuns(NamedTuple):
    """A model's evaluator and evaluations, with which more can be measured after its check."""

    evaluator: Evaluator
    #: By ``backend/device/dtype``.
    evaluations: Mapping[str, Evaluation]
    #: For a result of ``optimize``, which has no original: the run whose outputs are the model's.
    own: Evaluation | None = None

    def samples(self) -> list[Sample]:
        """Each with the model's outputs in its ``expected``. Empty if it gave none."""
        dataset = self.evaluator.dataset
        samples = list(dataset.samples[-_MOST_CALLS:])
        if self.own and self.own.run and self.own.model:
            samples = dataset.redirected(samples)
            request = TrialRequest(self.own.run.config, self.own.target, samples, records=True)
            self.evaluator.trials.submit(request, self.own.model.isolation)
        return samples if all(os.path.exists(sample.expected) for sample in samples) else []

    def relative_time(self, path: str, workload: str | None = None) -> RelativeTime:
        """Raises ``BackendError`` if the path was only simulated or replayed, or if it or the workload fails."""
        evaluation = self.evaluations[path]
        if not evaluation.run or evaluation.simulated or evaluation.run.trial.placement.replayed:
            raise refusal("it was not run as a whole")
        session, sample = self.evaluator.session, self.evaluator.dataset.timed
        name = workload or "transformer"
        timing = against_workload(session, evaluation.run.config, evaluation.target.device, sample, name)
        if not workload and timing.milliseconds < _OVERHEAD_MILLISECONDS:
            return self.relative_time(path, "overhead")
        return RelativeTime(name, float(f"{1 / timing.speedup:.4g}"))


def recorded(samples: Sequence[Sample]) -> list[RecordedCall]:
    calls = (noise_floor.against_original(sample, {}) for sample in samples)
    return [recorded_call(call.inputs, call.true, call.noise_floor) for call in calls]


def has_other_inputs(calls: Sequence[RecordedCall], samples: Sequence[Sample]) -> bool:
    pairs = zip(calls, samples, strict=False)
    return len(calls) != len(samples) or not all(call.is_of(npz.load(sample.inputs)) for call, sample in pairs)


def _other_shape(call: RecordedCall, outputs: Mapping[str, np.ndarray]) -> str:
    for name, shape in call.shapes.items():
        if name not in outputs:
            return f"output '{name}' is gone"
        if list(outputs[name].shape) != shape:
            return f"output '{name}' has shape {outputs[name].shape}, and had {tuple(shape)}"
    return ""


def measure(
    evaluator: Evaluator, calls: Sequence[RecordedCall], samples: Sequence[Sample], gate: Gate, allows_drift: bool
) -> Drift:
    """The model is held to what a path in its own precision is. If it ``allows_drift``, only to the gate."""
    comparisons = []
    for call, sample in zip(calls, samples, strict=True):
        outputs = npz.load(sample.expected)
        if why := _other_shape(call, outputs):
            return Drift(-PERFECT, why)
        now = {name: call.thinned(name, outputs[name]) for name in call.shapes}
        # The baseline's noise, and not today's, which would excuse a model that has turned random.
        comparisons.append(fidelity.Comparison(npz.load(sample.inputs), call.outputs, now, call.noise_floors))
    found = fidelity.measure(comparisons, evaluator.criteria.logits)
    if not found.calls:
        return Drift(-PERFECT, "no output has a value to compare")
    in_own_dtype = Target("", "cpu", evaluator.model.dtype)
    usual = Criteria(gate).miss(evaluator.model, in_own_dtype, Trial(fidelity=found, compared=samples))
    reason = gate.miss(found) if allows_drift else usual.reason if usual else ""
    if reason.startswith(("under", "within")):
        reason = f"{found.describe()}, which is {reason}"
    return Drift(round(found.judged_db, 1), reason.replace("the original", "the baseline"))
