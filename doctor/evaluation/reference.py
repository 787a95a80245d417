"""The original's own outputs, and the controls that clear it before a backend is blamed."""

import os
from dataclasses import dataclass, replace
from functools import cached_property

from doctor.evaluation import culprits
from doctor.evaluation.criteria import is_exact
from doctor.evaluation.scales import rounded_scales
from doctor.evaluation.sweeps import Sweeps
from doctor.evaluation.trials import Run, Trials
from doctor.models.dataset import Dataset
from doctor.models.model import Model
from doctor.wording import gist, title_of
from matrix.session import Session
from probes.api.backend import EVERY_PASS
from probes.api.behaviour import Behaviour, Frozen
from probes.api.errors import BackendError
from probes.api.faults import Fault
from probes.api.models import MODULE, Target
from probes.api.outcome import Status
from probes.api.trials import PERFECT, Sample, TrialRequest
from probes.backends import BACKENDS, reference_backend

_RANKING_NODES = {"TopK", "ArgMax", "ArgMin", "NonMaxSuppression", "Unique", "Hardmax"}


def own_target(model: Model) -> Target:
    """The target on which a model is taken to be itself."""
    return Target(reference_backend(model.spec.format).name, "cpu", model.dtype)


def _not_examined(what: str, error: BackendError) -> Fault:
    return Fault("not-examined", f"{what}: {gist(error.message, 160)}")


def observed(session: Session, model: Model, dataset: Dataset) -> Model:
    """With its ``behaviour``. A model that fails on its typical call has none, and its first trial says why."""
    target, behaviour = own_target(model), Behaviour()
    if model.graph:
        ops = {node.op_type for node in model.graph.nodes.values()}
        attends = any(word in op for op in ops for word in ("Softmax", "Attention", "Einsum"))
        behaviour = Behaviour(ranks_values=bool(ops & _RANKING_NODES), has_attention=attends)
    elif model.spec.format != MODULE:
        behaviour = Behaviour(ranks_values=True)  # nothing says that it does not
    else:
        try:
            executor = session.executor(target.backend, "Running", model.isolation)
            behaviour = executor.run(BACKENDS[target.backend].observe, model.spec, dataset.samples[0].inputs)
        except BackendError as error:
            behaviour = Behaviour([_not_examined("It was not searched for randomness, state or branches", error)])
    return replace(model, behaviour=behaviour)


@dataclass(eq=False)
class Reference:
    """Computes the outputs that every candidate is held against, and puts them where the dataset says."""

    session: Session
    model: Model
    dataset: Dataset
    #: How often the original is timed.
    turns: int = 0
    #: The outputs are those that it would give if no converter had rounded its constants.
    restore_scales: bool = False

    def __post_init__(self) -> None:
        self._trials, self.sweeps = Trials(self.session, self.dataset, self.turns), Sweeps(self.session, self.dataset)
        self._skipped_checks: list[Fault] = []

    @property
    def target(self) -> Target:
        return own_target(self.model)

    @cached_property
    def frozen(self) -> Frozen:
        """What a trace of the original would get wrong. If its suspects cannot be cleared, they stand."""
        if self.model.behaviour.thresholds is None:
            return Frozen()
        samples = [*self.dataset.everything, *self.dataset.edge_cases, *self.dataset.stress_cases]
        try:
            executor = self.session.executor(self.target.backend, "Tracing", self.model.isolation)
            return executor.run(BACKENDS[self.target.backend].frozen, self.model.spec, self.model.inputs, samples)
        except BackendError as error:
            return Frozen([_not_examined("Its code decides on its inputs, and the other side was not tried", error)])

    def _request(self, disabled: tuple[str, ...] = ()) -> TrialRequest:
        config = self._trials.config(self.model, self.target, disabled=disabled)
        return self._trials.request(config, self.model, self.target)

    def _record(self, request: TrialRequest) -> Run:
        """A stress case may take the runtime down, as an integer zero can. Then it runs again without them."""
        usual = list(self.dataset.edge_cases)
        stress = [one for one in self.dataset.stress_for(self.model, self.target) if one not in self.frozen.endless]
        request = request._replace(records=True, is_random=self.model.is_random)
        run = self._trials.submit(request._replace(edge_cases=[*usual, *stress]), self.model.isolation)
        died = run.error if run.error and (run.error.is_fatal or run.error.status is Status.TIMEOUT) else None
        if died and stress and os.path.exists(self.dataset.samples[0].expected):
            self._skipped_checks.append(
                _not_examined("The original died on a stress case, so some were left out", died)
            )
            return self._trials.submit(request._replace(edge_cases=usual), self.model.isolation)
        return run

    @cached_property
    def _unoptimized(self) -> Run | None:
        """The runtime's graph passes are suspects too, so where it can, the reference is computed without them."""
        if not (BACKENDS[self.target.backend].passes and self.model.graph and is_exact(self.model, self.target)):
            return None
        run = self._record(self._request((EVERY_PASS,)))
        return None if run.error else run

    @cached_property
    def run(self) -> Run | None:
        """Of the original as its users run it. None if its backend cannot be used."""
        if self.session.backend(self.target.backend).why_unavailable(self.target.device):
            return None
        has_rounded_scales = self.restore_scales and self.model.graph and any(rounded_scales(self.model.graph))
        if has_rounded_scales or self._unoptimized:
            return self._trials.run_once(self._request(), self.model)
        return self._record(self._trials.timed(self._request()))

    @cached_property
    def method(self) -> str:
        """Computes the original's outputs, and says how. Empty if there are none to trust."""
        samples = self.dataset.everything
        if self.run and (not self.model.graph or all(os.path.exists(one.expected) for one in samples)):
            return f"the original on {title_of(self.target)}"
        if not self.model.graph or self.model.is_random:
            return ""
        true = self.sweeps.compute(self.model, [*samples, *self.dataset.edge_cases], widen=True)
        return "" if set(samples) & set(true.values.inexact) else true.method

    def noise_floor(self) -> float:
        """The dB of the original against its own earlier outputs."""
        request = self._request()
        run = self._trials.submit(request._replace(samples=request.samples[:4], edge_cases=()), self.model.isolation)
        return run.trial.fidelity.snr_db if run.trial.fidelity else -PERFECT

    @cached_property
    def faults(self) -> list[Fault]:
        """What the controls found in the original itself."""
        graph, found = self.model.graph, [*self.model.behaviour.faults, *self._skipped_checks]
        if not os.path.exists(self.dataset.samples[0].expected):  # its own failure says it all
            found = [fault for fault in found if fault.kind != "not-examined"]
        run = (self._unoptimized or self.run) if graph and graph.random_nodes and self.run else None
        if graph and run and run.trial.noise_floor_db < PERFECT:
            detail = f"two runs on one input agree to {max(run.trial.noise_floor_db, 0):.0f} dB"
            found += [culprits.blame(graph, "random", name, detail) for name in graph.random_nodes]
        return found

    def own_sample(self, sample: Sample) -> Sample:
        """The same call as the original takes it."""
        dataset = self.dataset
        every = (*dataset.everything, *dataset.edge_cases, *dataset.stress_cases)
        return next(one for one in every if one.expected == sample.expected)
