"""Run whole models in workers."""

import math
import os
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from doctor.evaluation.criteria import Criteria
from doctor.models.dataset import Dataset, shapes_of
from doctor.models.model import Model
from matrix import machine
from matrix.executor import Isolation
from matrix.session import Session
from probes.api.backend import RunnerOptions
from probes.api.errors import BackendError
from probes.api.models import RunnerConfig, Target
from probes.api.outcome import Status
from probes.api.trials import Fidelity, Sample, Trial, TrialRequest
from probes.backends import BACKENDS
from probes.runtime import fidelity, npz, trial


class Run(NamedTuple):
    """One trial. With an ``error`` and no failed sample, the model did not load, or took its process down."""

    config: RunnerConfig
    trial: Trial
    error: BackendError | None = None

    @property
    def failed(self) -> list[Sample]:
        return [sample for sample, _ in self.trial.failures]


def compare(true: Sequence[Sample], others: Sequence[Sample], logits: Sequence[str]) -> Fidelity | None:
    """The outputs that two runs wrote for the same inputs. None if no call has both."""
    files = [(one.inputs, one.expected, other.expected) for one, other in zip(true, others, strict=True)]
    both = [paths for paths in files if all(map(os.path.exists, paths))]
    runs = ((npz.load(inputs), npz.load(expected), npz.load(outputs)) for inputs, expected, outputs in both)
    return fidelity.measure(runs, logits) if both else None


class Trials:
    """``turns`` is how often each model is timed. The same trial runs once, however often it is asked for."""

    def __init__(self, session: Session, dataset: Dataset, turns: int) -> None:
        self._session, self._dataset, self._turns = session, dataset, turns
        self.threads = machine.threads()
        self._done: dict[str, Run] = {}

    @cached_property
    def _usual_shapes(self) -> dict[str, list[int]] | None:
        first = shapes_of(self._dataset.samples[0])
        if all(shapes_of(sample) == first for sample in self._dataset.samples):
            return {name: list(shape) for name, shape in first.items()}
        return None

    def config(self, model: Model, target: Target, fixed_size: bool = False) -> RunnerConfig:
        runtime = BACKENDS[BACKENDS[target.backend].runtime]
        device = self._session.backend(runtime.name).device(target.device)
        assert device
        names = [spec.name for spec in model.inputs]
        shapes = self._usual_shapes if fixed_size and model.is_dynamic else None
        options = RunnerOptions(device, target.compute_dtype, self.threads, names, model.lineage[-1].spec, shapes)
        return RunnerConfig(runtime.name, model.spec, runtime.settings(options), model.outputs)

    def submit(self, request: TrialRequest, isolation: Isolation) -> Run:
        try:
            found = self._session.executor(request.config.runtime, "Running", isolation).run(trial.run, request)
        except BackendError as error:
            return Run(request.config, Trial(), error)
        failure = BackendError(Status.UNSUPPORTED, "run", found.failures[0][1]) if found.failures else None
        return Run(request.config, found, failure)

    def request(self, config: RunnerConfig, target: Target, criteria: Criteria) -> TrialRequest:
        """For comparing a model with the original, untimed."""
        samples, edge_cases = self._dataset.held_out(target), self._dataset.valid_edge_cases()
        return TrialRequest(config, target, samples, edge_cases, criteria.logits, early_stop_db=criteria.early_stop_db)

    def run_once(self, request: TrialRequest, model: Model, time_to_beat: float = math.inf) -> Run:
        if (key := repr(request.config)) not in self._done:
            timed = self._dataset.samples[0] if self._turns else None
            request = request._replace(timed=timed, turns=self._turns, time_to_beat=time_to_beat)
            self._done[key] = self.submit(request, model.isolation)
        return self._done[key]

    def smoke_test(self, model: Model, target: Target) -> Run:
        """Whether it loads and runs on a few samples."""
        samples = self._dataset.redirected(self._dataset.few())
        return self.submit(TrialRequest(self.config(model, target), target, samples), model.isolation)
