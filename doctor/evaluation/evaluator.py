"""The one function under every command that takes a model: ``Evaluator.evaluate``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from doctor.diagnosis.faults import fold
from doctor.evaluation import culprits, divergence, float16
from doctor.evaluation.benchmark import Timing
from doctor.evaluation.building import Builder
from doctor.evaluation.criteria import Criteria, Miss
from doctor.evaluation.evaluation import Candidate, Evaluation, size_of
from doctor.evaluation.hazards import Hazards
from doctor.evaluation.reference import Reference, observed, own_target
from doctor.evaluation.scales import rounded_scales
from doctor.evaluation.sweeps import Sweeps
from doctor.evaluation.trials import Run, Trials, compare
from doctor.models.dataset import Dataset, Origin
from doctor.models.model import Model
from doctor.report import Finding, Path, Severity
from doctor.wording import gist, title_of
from matrix.executor import Isolation
from matrix.session import Session
from probes.api.backend import EVERY_PASS
from probes.api.errors import BackendError
from probes.api.faults import Fault
from probes.api.models import MODULE, RunnerConfig, Target, TensorSpec
from probes.api.outcome import FAILURES, Status
from probes.api.trials import Sample, Trial
from probes.backends import BACKENDS


@dataclass(eq=False)
class Evaluator:
    """Holds candidates for one model against the reference's outputs on one dataset. ``Evaluator.of`` makes one."""

    session: Session
    model: Model
    dataset: Dataset
    criteria: Criteria
    reference: Reference
    #: What stopped some candidate, and is worth a warning even if another one works.
    caveats: list[Fault] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        session: Session,
        model: Model,
        dataset: Dataset,
        criteria: Criteria,
        turns: int = 0,
        restore_scales: bool = False,
    ) -> Evaluator:
        """For a model that is its own reference. The last two arguments are the ``Reference``'s."""
        model = observed(session, model, dataset)
        dataset = dataset.with_stress_cases(model)
        return cls(session, model, dataset, criteria, Reference(session, model, dataset, turns, restore_scales))

    def __post_init__(self) -> None:
        self.trials = Trials(self.session, self.dataset, self.reference.turns)
        self.sweeps = Sweeps(self.session, self.dataset)
        self.hazards = Hazards(self.session, self.dataset, self.sweeps, self.criteria)
        self.builder = Builder(self)
        self._narrowed = {self.model.inputs: self}

    @property
    def own_target(self) -> Target:
        return own_target(self.model)

    def narrowed(self, inputs: tuple[TensorSpec, ...] | None) -> Evaluator:
        """For the same model with fewer dynamic axes."""
        if inputs is not None and inputs not in self._narrowed:
            model = replace(self.model, inputs=inputs)
            dataset = self.dataset.narrowed(model)
            reference = replace(self.reference, model=model, dataset=dataset)
            self._narrowed[inputs] = replace(self, model=model, dataset=dataset, reference=reference)
        return self if inputs is None else self._narrowed[inputs]

    def on_sample(self, sample: Sample) -> Evaluator:
        samples = self.dataset.redirected([sample])
        dataset = replace(self.dataset, samples=samples, calibration=(), edge_cases=(), stress_cases=())
        return Evaluator(self.session, self.model, dataset, self.criteria, Reference(self.session, self.model, dataset))

    def _forgotten(self, candidate: Candidate) -> list[Fault]:
        """What the candidate's recipes would lose of the model's Python code, whatever this dataset shows."""
        frozen, own, found = self.reference.frozen, self.model.behaviour.faults, []
        if candidate.recipes:
            found += [fault for fault in own if fault.kind == "keeps-state"]
        if any(recipe.freezes_sizes for recipe in candidate.recipes):
            found += [fault for fault in own if fault.kind == "frozen-value"]
        if any(recipe.freezes_values for recipe in candidate.recipes):
            found += [*frozen.on_values, *frozen.on_sizes]
        return found

    def evaluate(
        self, candidate: Candidate, criteria: Criteria | None = None, time_to_beat: float = math.inf
    ) -> Evaluation:
        """Build it, run it, and judge it. One that takes longer than ``time_to_beat`` is verified only briefly."""
        if (narrowed := self.narrowed(candidate.inputs)) is not self:
            evaluation = narrowed.evaluate(candidate, criteria, time_to_beat)
            evaluation.fixed_axes = [name for name in self.model.axes if name not in narrowed.model.axes]
            return evaluation
        evaluation, criteria = Evaluation(candidate), criteria or self.criteria
        if self.model is self.reference.model and candidate == Candidate(self.own_target) and self.reference.run:
            evaluation.model, evaluation.run = self.model, self.reference.run
            return self._judged(evaluation, criteria)
        _ = self.reference.method  # it also shows which edge cases the original takes, and so the converters may get
        if forgotten := self._forgotten(candidate):
            self.caveats += forgotten
            evaluation.may_need_fixed_axes = set(forgotten) <= set(self.reference.frozen.on_sizes)
            return evaluation.fail(Status.WRONG, forgotten)
        try:
            model = self.builder.build(candidate)
        except BackendError as error:
            lacks_op = any(fault.kind == "converter-lacks-op" for fault in error.faults)
            is_hopeless = lacks_op or error.status is not Status.UNSUPPORTED or self.reference.frozen.on_values
            evaluation.error, evaluation.may_need_fixed_axes = error, not is_hopeless
            return evaluation.fail(error.status, error.faults, "" if error.faults else error.message)
        evaluation.size = size_of(model.folder) if model.parent else 0
        return self.tried(evaluation, model, criteria, time_to_beat)

    def tried(
        self, evaluation: Evaluation, model: Model, criteria: Criteria, time_to_beat: float = math.inf
    ) -> Evaluation:
        """Run and judge a model that is built already."""
        candidate, target, evaluation.model = evaluation.candidate, evaluation.target, model
        config = self.trials.config(model, target, candidate.fixed_size, candidate.disabled)
        if BACKENDS[target.backend].needs_typed_graph and model.dtype != target.dtype:
            return self._simulate_float16(evaluation, config, criteria)
        evaluation.run = self.trials.run_once(self.trials.request(config, model, target, criteria), model, time_to_beat)
        return self._judged(evaluation, criteria)

    def verify(self, candidate: Candidate, model: Model, config: RunnerConfig, criteria: Criteria) -> Evaluation:
        """A model that is written already, in a fresh process."""
        request = self.trials.request(config, model, candidate.target, criteria)
        run = self.trials.submit(request, Isolation.FRESH_WORKER)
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
            return evaluation.fail(Status.UNSUPPORTED, [*faults, *self.hazards.of(model, evaluation.target)])
        if found.error:
            return evaluation.fail(found.error.status, remark=gist(found.error.message, 160))
        evaluation.simulated = True
        evaluation.run = Run(config, Trial(fidelity=compare(few, outputs, criteria.logits), compared=few))
        return self._judged(evaluation, criteria)

    def _failed_on(self, evaluation: Evaluation, sample: Sample | None) -> list[Fault]:
        """The user's lines that explain a failure on this sample, if some do."""
        frozen, is_resized = self.reference.frozen, bool(sample and sample.resized)
        evaluation.may_need_fixed_axes = is_resized or (sample is not None and sample != self.dataset.samples[0])
        is_by_another_tool = self.model is not self.reference.model
        return [*(frozen.on_sizes if is_resized else ()), *(frozen.on_values if is_by_another_tool and sample else ())]

    def _missed(self, evaluation: Evaluation, miss: Miss) -> Evaluation:
        target, usual, evaluation.miss = evaluation.target, evaluation.fidelity, miss
        assert usual
        detail = f"In {target.dtype}: {miss.reason}."
        if not usual.mismatch and usual.equal is None:
            detail += f" Over the usual inputs, {usual.describe()}."
        faults = self._failed_on(evaluation, miss.sample) or [Fault("inaccurate", detail, target=title_of(target))]
        return evaluation.fail(Status.WRONG, faults, miss.reason)

    def _judged(self, evaluation: Evaluation, criteria: Criteria) -> Evaluation:
        model, run, target, title = evaluation.model, evaluation.run, evaluation.target, title_of(evaluation.target)
        assert model and run
        trial, replayed = run.trial, run.trial.placement.replayed
        if run.error and replayed and criteria.promised_db is None and self.dataset.samples[0] in run.failed:
            # The replay may lack an op that the real runtime has.
            return evaluation.fail(Status.UNVERIFIED, remark=gist(run.error.message, 160))
        if run.error:
            evaluation.error = run.error
            faults = self._failed_on(evaluation, run.failed[0] if run.failed else None)
            return evaluation.fail(run.error.status, faults or [culprits.of_whole_model(model, target, run)])
        if model.parent and model.graph and (self.model.dtype, model.dtype) == ("float32", "float16"):
            trial = self.hazards.no_better_than_true_float16(model, trial)
        evaluation.fidelity, evaluation.runs_as = trial.fidelity, trial.placement.runs_as
        if trial.milliseconds and not replayed:
            evaluation.timing = Timing(trial.milliseconds, trial.milliseconds)
        evaluation.warnings = [Fault("cpu-fallback", label=name, target=title) for name in trial.placement.on_cpu]
        evaluation.warnings += self._unproven_or_dropped(model)
        overflows = [Fault("float16-overflow", label=name) for name in trial.placement.overflows]
        if hazards := overflows or self.hazards.of(model, target):
            return evaluation.fail(Status.WRONG, hazards)
        if miss := criteria.miss(self.model, target, trial):
            return self._missed(evaluation, miss)
        if reason := criteria.unproven(self.model, target, trial):
            return evaluation.fail(Status.SKIPPED, [Fault("nothing-compared", f"In {target.dtype}: {reason}.")], reason)
        evaluation.status = Status.UNVERIFIED if replayed else Status.EMULATED if evaluation.runs_as else Status.OK
        return evaluation

    def _unproven_or_dropped(self, model: Model) -> list[Fault]:
        """What a converted model that is right still lacks."""
        found = list(self.reference.frozen.unproven) if model.limits else []
        graph = next((one.graph for one in model.lineage[:-1] if one.graph), None)
        kept = {spec.name for spec in graph.inputs} if graph else set()
        if graph and (unread := [f"'{spec.name}'" for spec in model.inputs if spec.name not in kept]):
            found.append(Fault("dropped-input", f"The export has no {', '.join(unread)}, which changed no result."))
        return found

    def without_bad_pass(self, evaluation: Evaluation) -> Evaluation | None:
        """A failed one again, with the fewest of the runtime's graph passes off that make it right, if that does."""
        model, candidate, passes = evaluation.model, evaluation.candidate, BACKENDS[evaluation.target.backend].passes
        if evaluation.status not in FAILURES or evaluation.status is Status.TIMEOUT or not (model and passes):
            return None
        if evaluation.simulated or candidate.target.quantization or not (evaluation.error or evaluation.miss):
            return None

        def attempt(disabled: Sequence[str]) -> Evaluation:
            trying = Evaluation(candidate._replace(disabled=tuple(disabled)), size=evaluation.size)
            trying.fixed_axes = evaluation.fixed_axes
            return self.narrowed(candidate.inputs).tried(trying, model, self.criteria)

        if not ((cured := attempt([EVERY_PASS])).is_right and cured.fidelity):
            return None
        while len(passes) > 1:
            half = len(passes) // 2
            passes = passes[:half] if attempt(passes[:half]).is_right else passes[half:]
        cured = alone if (alone := attempt(passes)).is_right else cured
        symptom = evaluation.error.message if evaluation.error else evaluation.remark
        cured.warnings.append(
            Fault("optimizer-bug", symptom, op=cured.candidate.disabled[0], target=title_of(cured.target))
        )
        return cured

    def _located(self, evaluation: Evaluation, fault: Fault) -> Fault:
        """With the place at which the results first differ."""
        assert evaluation.model and evaluation.miss
        found = divergence.locate(self.reference, evaluation.model, evaluation.target, evaluation.miss)
        if found is None:
            return fault
        is_module = self.reference.model.spec.format == MODULE
        placed = fault._replace(module=found.place) if is_module else fault._replace(label=found.place)
        return placed._replace(op=found.op, where=found.where, detail=f"the results first differ here. {fault.detail}")

    def explain(self, evaluation: Evaluation) -> Evaluation:
        """Find the cause and the place of a failure, and what is suspect in a run with none. That takes a while."""
        model, run, target = evaluation.model, evaluation.run, evaluation.target
        if (narrowed := self.narrowed(evaluation.candidate.inputs)) is not self:
            return narrowed.explain(evaluation)
        if model is None or run is None or evaluation.explained or any(fault.where for fault in evaluation.faults):
            return evaluation
        evaluation.explained = True
        if cured := self.without_bad_pass(evaluation):
            evaluation.faults = [fault for fault in cured.warnings if fault.kind == "optimizer-bug"]
        elif evaluation.status in FAILURES and run.error and model.graph:
            runtime = target._replace(backend=run.config.runtime)
            found = culprits.diagnose(self.sweeps, model, runtime, run, self.dataset.few())
            evaluation.faults = [*found.faults, *(self.hazards.of(model, target) if model.dtype == "float32" else ())]
        elif evaluation.status in FAILURES and run.failed and model.spec.format == MODULE:
            evaluation.faults = self.hazards.scan(model, target, run.failed[:2]) or evaluation.faults
        elif evaluation.miss and not evaluation.simulated:
            evaluation.faults = [self._located(evaluation, fault) for fault in evaluation.faults]
        if model.graph and not run.error:
            is_explained = run.trial.all_finite or any(one.kind == "float16-overflow" for one in evaluation.faults)
            evaluation.warnings += [
                *rounded_scales(model.graph),
                *(() if is_explained else self.hazards.not_finite(model)),
            ]
        return evaluation

    def findings(
        self, met: Sequence[tuple[Evaluation, Path]], severity: Severity = Severity.ERROR, repair: str = ""
    ) -> list[Finding]:
        """Faults and warnings in words. ``met`` has each evaluation with its row, and ``repair`` is a command."""
        synthetic = self.dataset.origin is Origin.SYNTHETIC
        faults = [(fault, path) for one, path in met for fault in one.faults]
        warnings: list[tuple[Fault, Path | None]] = [(fault, path) for one, path in met for fault in one.warnings]
        if severity is not Severity.ERROR:  # another path was proven, and this one's row says that it was not
            faults = [(fault, path) for fault, path in faults if fault.kind != "nothing-compared"]
        told = {(fault.kind, fault.where) for fault, _ in faults if fault.where or not fault.target}
        own = [fault for fault in self.reference.faults if fault.kind != "frozen-value"]
        warnings += [(fault, None) for fault in (*own, *self.caveats) if (fault.kind, fault.where) not in told]
        found = fold(faults, severity, self.session.environment, synthetic, repair)
        if self.model.dtype == "float16":  # only its float32 form can be converted safely
            found = [one._replace(command="") if one.id == "float16-overflow" else one for one in found]
        return found + fold(warnings, Severity.WARNING, None, synthetic, repair)
