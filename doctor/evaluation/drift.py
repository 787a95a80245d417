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
from probes.api.errors import BackendError
from probes.api.models import Target
from probes.api.trials import PERFECT, Sample, Trial, TrialRequest
from probes.runtime import fidelity, npz

_MOST_CALLS = 16
#: A call that is quicker than this is mostly the runtime's own overhead, and is held against that.
_OVERHEAD_MILLISECONDS = 0.3


class Drift(NamedTuple):
    snr_db: float
    #: Why it is too far, if it is.
    miss: str


class Tried(NamedTuple):
    """The means by which a model was checked, with which more can be measured."""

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

    def relative_time(self, path: str, workload: str | None = None) -> RelativeTime | None:
        """None for a path that was only simulated or replayed, or whose backend cannot run the workload."""
        evaluation = self.evaluations.get(path)
        if not (evaluation and evaluation.run) or evaluation.simulated or evaluation.run.trial.placement.replayed:
            return None
        where = self.evaluator.session, evaluation.run.config, evaluation.target.device, self.evaluator.dataset.timed
        try:
            timing = against_workload(*where, workload or "transformer")
            if not workload and timing.milliseconds < _OVERHEAD_MILLISECONDS:
                return self.relative_time(path, "overhead")
        except BackendError:
            return None
        return RelativeTime(workload or "transformer", float(f"{1 / timing.speedup:.4g}"))


def recorded(samples: Sequence[Sample]) -> list[RecordedCall]:
    return [recorded_call(npz.load(sample.inputs), npz.load(sample.expected)) for sample in samples]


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


def measure(evaluator: Evaluator, calls: Sequence[RecordedCall], samples: Sequence[Sample], gate: Gate | None) -> Drift:
    """With no ``gate``, the model is held to what a path in its own precision is."""
    comparisons = []
    for call, sample in zip(calls, samples, strict=True):
        outputs = npz.load(sample.expected)
        if why := _other_shape(call, outputs):
            return Drift(-PERFECT, why)
        floors = npz.load(sample.noise_floor_file) if os.path.exists(sample.noise_floor_file) else {}
        now = {name: call.thinned(name, outputs[name]) for name in call.shapes}
        floor = {
            name: call.thinned(name, np.broadcast_to(floors[name], call.shapes[name])) for name in now.keys() & floors
        }
        comparisons.append(fidelity.Comparison(npz.load(sample.inputs), call.outputs, now, floor))
    found = fidelity.measure(comparisons, evaluator.criteria.logits)
    if not found.calls:
        return Drift(-PERFECT, "no output has a value to compare")
    in_own_dtype = Target("", "cpu", evaluator.model.dtype)
    usual = Criteria().miss(evaluator.model, in_own_dtype, Trial(fidelity=found, compared=samples))
    reason = gate.miss(found) if gate else usual.reason if usual else ""
    figure = "" if found.mismatch or found.equal is not None else f"output '{found.output}' has {found.snr_db:.1f} dB: "
    return Drift(round(found.judged_db, 1), reason and figure + reason.replace("the original", "the baseline"))
