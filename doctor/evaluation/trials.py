"""Run whole models in workers."""

import math
import os
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from doctor.evaluation.criteria import Criteria
from doctor.models.dataset import Dataset, shapes_of, sizes_in
from doctor.models.model import Model
from matrix import atlas
from matrix.cell_source import CellSource
from matrix.executor import Isolation
from matrix.session import Session
from probes.api.backend import RunnerOptions
from probes.api.errors import BackendError
from probes.api.models import Quantization, RunnerConfig, Target
from probes.api.outcome import Status
from probes.api.trials import Fidelity, Sample, Trial, TrialRequest
from probes.backends import BACKENDS
from probes.runtime import cores, fidelity, noise_floor, npz, trial

_USUAL = Criteria()


class Run(NamedTuple):
    """One trial. With an ``error`` and no failed sample, the model did not load, or took its process down."""

    config: RunnerConfig
    trial: Trial
    error: BackendError | None = None

    @property
    def failed(self) -> list[Sample]:
        return [sample for sample, _ in self.trial.failures]


def with_outputs(true: Sequence[Sample], others: Sequence[Sample]) -> list[tuple[Sample, Sample]]:
    """The calls on which both of two runs wrote outputs."""
    pairs = zip(true, others, strict=True)
    return [(one, other) for one, other in pairs if os.path.exists(one.expected) and os.path.exists(other.expected)]


def compare(true: Sequence[Sample], others: Sequence[Sample], logits: Sequence[str]) -> Fidelity | None:
    """The outputs that two runs wrote for the same inputs. None if no call has both."""
    both = with_outputs(true, others)
    calls = (noise_floor.against_original(one, npz.load(other.expected)) for one, other in both)
    return fidelity.measure(calls, logits) if both else None


class Trials:
    """``turns`` is how often each model is timed. The same trial runs once, however often it is asked for."""

    def __init__(self, session: Session, dataset: Dataset, turns: int) -> None:
        self._session, self._dataset, self._turns = session, dataset, turns
        self.threads = cores.threads()
        self._done: dict[str, Run] = {}

    @cached_property
    def usual_shapes(self) -> dict[str, list[int]] | None:
        """Those that every call has, or that the user serves."""
        if self._dataset.timed_generation:  # its cache grows with every call
            return None
        first = shapes_of(self._dataset.timed)
        if self._dataset.served or all(shapes_of(sample) == first for sample in self._dataset.samples):
            return {name: list(shape) for name, shape in first.items()}
        return None

    def config(
        self,
        model: Model,
        target: Target,
        for_usual_size: bool = False,
        disabled: tuple[str, ...] = (),
        machine: CellSource | None = None,
    ) -> RunnerConfig:
        """Made-up inputs flatter rounded activations, so without real ones the runtime is to round none."""
        runtime = BACKENDS[BACKENDS[target.backend].runtime]
        info = (machine or self._session).backend(runtime.name)
        device = info.device(target.device)
        assert device
        options = RunnerOptions(
            device,
            target.compute_dtype,
            self.threads,
            model.inputs,
            model.lineage[-1].spec,
            self.usual_shapes if for_usual_size and model.is_dynamic else None,
            disabled,
            float_activations=target.quantization is Quantization.WEIGHTS and not self._dataset.calibration,
            release=atlas.parse_version(info.version),
            custom_ops=self._session.settings.custom_ops,
            tuning=target.tuning,
        )
        generation = model.generation.settings if model.generation else None
        return RunnerConfig(runtime.name, model.spec, runtime.settings(options), model.outputs, generation=generation)

    def submit(self, request: TrialRequest, isolation: Isolation) -> Run:
        try:
            found = self._session.executor(request.config.runtime, "Running", isolation).run(trial.run, request)
        except BackendError as error:
            return Run(request.config, Trial(), error)
        failure = BackendError(Status.UNSUPPORTED, "run", found.failures[0][1]) if found.failures else None
        return Run(request.config, found, failure)

    def request(self, config: RunnerConfig, model: Model, target: Target, criteria: Criteria = _USUAL) -> TrialRequest:
        """For comparing a model with the original, untimed. It gets no stress case beyond its limits."""

        def is_within_limits(sample: Sample) -> bool:
            sizes = sizes_in(sample, model.inputs) if model.limits else {}
            return all(sizes.get(name, 0) <= limit for name, limit in model.limits.items())

        dataset = self._dataset
        taken = [one for one in dataset.stress_for(model, target) if os.path.exists(one.expected)]
        edge_cases = [*dataset.valid_edge_cases(), *filter(is_within_limits, taken)]
        samples = dataset.held_out(target)
        return TrialRequest(config, target, samples, edge_cases, criteria.logits, early_stop_db=criteria.early_stop_db)

    def timed(self, request: TrialRequest, time_to_beat: float = math.inf) -> TrialRequest:
        sample = self._dataset.timed if self._turns else None
        return request._replace(timed=sample, turns=self._turns, time_to_beat=time_to_beat)

    def run_once(self, request: TrialRequest, model: Model, time_to_beat: float = math.inf) -> Run:
        if (key := repr(request.config)) not in self._done:
            self._done[key] = self.submit(self.timed(request, time_to_beat), model.isolation)
        return self._done[key]

    def smoke_test(self, model: Model, target: Target) -> Run:
        """Whether it loads and runs on a few samples."""
        samples = self._dataset.redirected(self._dataset.few())
        return self.submit(TrialRequest(self.config(model, target), target, samples), model.isolation)
