"""The one function under every command that takes a model: ``Evaluator.evaluate``."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from doctor.diagnosis.faults import fold
from doctor.evaluation import culprits, float16
from doctor.evaluation.benchmark import Timing
from doctor.evaluation.building import Builder
from doctor.evaluation.criteria import Criteria
from doctor.evaluation.evaluation import Candidate, Evaluation, size_of
from doctor.evaluation.scales import rounded_scales
from doctor.evaluation.sweeps import Sweeps
from doctor.evaluation.trials import Run, Trials, compare
from doctor.models.dataset import Dataset, Origin
from doctor.models.model import Model
from doctor.report import Finding, Path, Severity
from doctor.wording import gist, title_of
from matrix.executor import Isolation
from matrix.session import Session
from probes.api.errors import BackendError
from probes.api.faults import Fault, FaultKind
from probes.api.models import MODULE, RunnerConfig, Target, TensorSpec
from probes.api.outcome import FAILURES, Status
from probes.api.trials import PERFECT, Sample, Trial, TrialRequest
from probes.backends import BACKENDS, reference_backend


@dataclass(eq=False)
class Evaluator:
    """Holds candidates for one model against its own outputs on one dataset."""

    session: Session
    model: Model
    dataset: Dataset
    criteria: Criteria
    #: How often each candidate is timed.
    turns: int = 0
    #: The original's outputs are those that it would give if no converter had rounded its constants.
    restore_scales: bool = False

    def __post_init__(self) -> None:
        self.trials = Trials(self.session, self.dataset, self.turns)
        self.sweeps = Sweeps(self.session, self.dataset)
        self.builder = Builder(self)
        self._narrowed = {self.model.inputs: self}

    @cached_property
    def reference_target(self) -> Target:
        """The target whose outputs are the reference."""
        return Target(reference_backend(self.model.spec.format).name, "cpu", self.model.dtype)

    def narrowed(self, inputs: tuple[TensorSpec, ...]) -> Evaluator:
        """For the same model with fewer dynamic axes."""
        if inputs not in self._narrowed:
            model = replace(self.model, inputs=inputs)
            self._narrowed[inputs] = replace(self, model=model, dataset=self.dataset.narrowed(model))
        return self._narrowed[inputs]

    def on_sample(self, sample: Sample) -> Evaluator:
        dataset = replace(self.dataset, samples=self.dataset.redirected([sample]), calibration=(), edge_cases=())
        return Evaluator(self.session, self.model, dataset, self.criteria)

    def _reference_request(self) -> TrialRequest:
        config = self.trials.config(self.model, self.reference_target)
        return self.trials.request(config, self.reference_target, self.criteria)

    def noise_floor(self) -> float:
        """The dB of the original against its own earlier outputs."""
        request = self._reference_request()
        run = self.trials.submit(request._replace(samples=request.samples[:4], edge_cases=()), self.model.isolation)
        return run.trial.fidelity.snr_db if run.trial.fidelity else -PERFECT

    @cached_property
    def _has_rounded_scales(self) -> bool:
        return bool(self.restore_scales and self.model.graph and any(rounded_scales(self.model.graph)))

    @cached_property
    def original_run(self) -> Run | None:
        """Runs the original and saves its outputs. None if its backend cannot be used."""
        if self.session.backend(self.reference_target.backend).why_unavailable(self.reference_target.device):
            return None
        request = self._reference_request()
        if not (self.model.is_random or self._has_rounded_scales):
            request = request._replace(edge_cases=self.dataset.edge_cases, records=True)
        return self.trials.run_once(request, self.model)

    @cached_property
    def reference_method(self) -> str:
        """Computes the original's outputs, and says how. Empty if there are none to trust."""
        samples = self.dataset.everything
        if self.model.is_random:
            return ""
        if self.original_run and (not self.model.graph or all(os.path.exists(one.expected) for one in samples)):
            return f"the original on {title_of(self.reference_target)}"
        if not self.model.graph:
            return ""
        true = self.sweeps.compute(self.model, [*samples, *self.dataset.edge_cases], widen=True)
        return "" if set(samples) & set(true.values.inexact) else true.method

    def evaluate(
        self, candidate: Candidate, criteria: Criteria | None = None, time_to_beat: float = math.inf
    ) -> Evaluation:
        """Build it, run it, and judge it. One that takes longer than ``time_to_beat`` is verified only briefly."""
        evaluation, target, criteria = Evaluation(candidate), candidate.target, criteria or self.criteria
        if candidate == Candidate(self.reference_target) and self.original_run:
            evaluation.model, evaluation.run = self.model, self.original_run
            return self._judged(evaluation, criteria)
        _ = self.reference_method  # it also shows which edge cases the original takes, and so the converters may get
        try:
            evaluation.model = model = self.builder.build(candidate)
        except BackendError as error:
            evaluation.error = error
            return evaluation.fail(error.status, error.faults, "" if error.faults else error.message)
        evaluation.size = size_of(evaluation.folder) if model.parent else 0
        config = self.trials.config(model, target, candidate.fixed_size)
        if BACKENDS[target.backend].needs_typed_graph and model.dtype != target.dtype:
            return self._simulate_float16(evaluation, config, criteria)
        evaluation.run = self.trials.run_once(self.trials.request(config, target, criteria), model, time_to_beat)
        return self._judged(evaluation, criteria)

    def verify(self, candidate: Candidate, model: Model, config: RunnerConfig, criteria: Criteria) -> Evaluation:
        """A model that is written already, in a fresh process."""
        run = self.trials.submit(self.trials.request(config, candidate.target, criteria), Isolation.FRESH_WORKER)
        evaluation = self._judged(Evaluation(candidate, model=model, run=run), criteria)
        if evaluation.is_right and run.trial.nan_outputs:
            detail = f"Output '{run.trial.nan_outputs[0]}' holds NaN."
            evaluation.fail(Status.WRONG, [Fault("inaccurate", detail, target=title_of(candidate.target))])
        return evaluation

    def _simulate_float16(self, evaluation: Evaluation, config: RunnerConfig, criteria: Criteria) -> Evaluation:
        """For a float32 graph that is to run in float16: each node runs as it would after a plain conversion."""
        model, few = evaluation.model, self.dataset.few()
        assert model and model.graph
        outputs = self.dataset.redirected(few)
        found = self.sweeps.culprits(model, evaluation.target, outputs, {}, float16.halvable(model.graph))
        if found.failures:
            faults = culprits.classify(model.graph, evaluation.target, found)
            return evaluation.fail(Status.UNSUPPORTED, [*faults, *self.hazards(model, evaluation.target)])
        if found.error:
            return evaluation.fail(found.error.status, remark=gist(found.error.message, 160))
        evaluation.simulated = True
        evaluation.run = Run(config, Trial(fidelity=compare(few, outputs, criteria.logits)))
        return self._judged(evaluation, criteria)

    def _judged(self, evaluation: Evaluation, criteria: Criteria) -> Evaluation:
        model, run, target, title = evaluation.model, evaluation.run, evaluation.target, title_of(evaluation.target)
        assert model and run
        trial, replayed = run.trial, run.trial.placement.replayed
        if run.error and replayed and criteria.promised_db is None and self.dataset.samples[0] in run.failed:
            # The replay may lack an op that the real runtime has.
            return evaluation.fail(Status.UNVERIFIED, remark=gist(run.error.message, 160))
        if run.error:
            evaluation.error = run.error
            return evaluation.fail(run.error.status, [culprits.of_whole_model(model, target, run)])
        if model.parent and model.graph and (self.model.dtype, model.dtype) == ("float32", "float16"):
            trial = self._no_better_than_true_float16(model, trial)
        evaluation.fidelity, evaluation.runs_as = trial.fidelity, trial.placement.runs_as
        if trial.milliseconds and not replayed:
            evaluation.timing = Timing(trial.milliseconds, trial.milliseconds)
        evaluation.warnings = [Fault("cpu-fallback", label=name, target=title) for name in trial.placement.on_cpu]
        if hazards := self.hazards(model, target):
            return evaluation.fail(Status.WRONG, hazards)
        if trial.fidelity and (miss := criteria.miss(self.model, target, trial)):
            usual = "" if trial.fidelity.mismatch else f" On the usual inputs, {trial.fidelity.describe()}."
            detail = f"In {target.dtype}: {miss}.{usual}"
            return evaluation.fail(Status.WRONG, [Fault("inaccurate", detail, target=title)], miss)
        evaluation.status = Status.UNVERIFIED if replayed else Status.EMULATED if evaluation.runs_as else Status.OK
        return evaluation

    def _no_better_than_true_float16(self, model: Model, trial: Trial) -> Trial:
        """A CPU may compute in float32, and hide what a GPU would show."""
        true = compare(self.dataset.few(), self.sweeps.true_values(model).samples, self.criteria.logits)
        if true and trial.fidelity and true.snr_db < trial.fidelity.snr_db:
            return trial._replace(fidelity=true._replace(calls=trial.fidelity.calls))
        return trial

    def scan(self, target: Target, samples: Sequence[Sample]) -> list[Fault]:
        """Every op of the original, a module, that fails or overflows there."""
        backend, calls = BACKENDS[target.backend], [sample.inputs for sample in samples[:2]]
        executor = self.session.executor(backend.name, isolation=self.model.isolation)
        try:
            found = executor.run(backend.scan, self.model.spec, target, calls)
        except BackendError:
            return []
        return [one if one.kind == "float16-overflow" else one._replace(target=title_of(target)) for one in found]

    def hazards(self, model: Model, target: Target) -> list[Fault]:
        """What float16 does to a float32 model, whether or not this machine or these outputs would show it."""
        if (model.dtype, target.dtype) != ("float32", "float16"):
            return []
        if graph_form := next((one for one in model.lineage if one.graph), None):
            assert graph_form.graph
            ranges = self.sweeps.true_values(graph_form, ranges=True).values.ranges
            return list(float16.hazards(graph_form.graph, ranges))
        if self.model.spec.format != MODULE:
            return []
        eager = (
            target
            if target.backend == self.reference_target.backend
            else self.reference_target._replace(dtype="float16")
        )
        return [fault for fault in self.scan(eager, self.dataset.few()) if fault.kind == "float16-overflow"]

    def explain(self, evaluation: Evaluation) -> Evaluation:
        """Find the nodes behind a run that failed, and what is suspect in one that did not. That takes a while."""
        model, run, target = evaluation.model, evaluation.run, evaluation.target
        if model is None or run is None:
            return evaluation
        if evaluation.status in FAILURES and run.error and model.graph:
            runtime = target._replace(backend=run.config.runtime)
            found = culprits.diagnose(self.sweeps, model, runtime, run, self.dataset.few())
            evaluation.faults = [*found.faults, *self.hazards(model, target)]
        elif evaluation.status in FAILURES and run.failed and model.spec.format == MODULE:
            evaluation.faults = self.scan(target, run.failed) or evaluation.faults
        elif model.graph and not run.error:
            evaluation.warnings += [*rounded_scales(model.graph), *self._not_finite(model, run.trial)]
        return evaluation

    def findings(
        self, met: Sequence[tuple[Evaluation, Path]], severity: Severity = Severity.ERROR, repair: str = ""
    ) -> list[Finding]:
        """Faults and warnings in words. ``met`` has each evaluation with its row, and ``repair`` is a command."""
        synthetic = self.dataset.origin is Origin.SYNTHETIC
        faults = [(fault, path) for one, path in met for fault in one.faults]
        warnings = [(fault, path) for one, path in met for fault in one.warnings]
        found = fold(faults, severity, self.session.environment, synthetic, repair)
        return found + fold(warnings, Severity.WARNING, None, synthetic, repair)

    def _not_finite(self, model: Model, trial: Trial) -> list[Fault]:
        """The nodes at which NaN or infinity starts: in the outputs, or only in true float16."""
        assert model.graph
        may_hide = model.dtype == "float16" and trial.placement.runs_as == "float32" and not model.is_random
        if trial.all_finite and not may_hide:
            return []
        true = self.sweeps.true_values(model, ranges=True)
        if trial.all_finite:
            found = compare(self.dataset.few(), true.samples, self.criteria.logits)
            if found is None or found.snr_db >= self.criteria.gate.snr_db:
                return []
        detail = "it gives NaN or infinity from finite values"
        broken = [name for name, seen in true.values.ranges.items() if seen.breaks]
        kind: FaultKind = "float16-overflow" if model.dtype == "float16" else "not-finite"
        return [culprits.blame(model.graph, kind, name, detail) for name in broken]
