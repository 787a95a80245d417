"""The one function under every command that takes a model: ``Evaluator.evaluate``."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from doctor.evaluation import culprits, float16
from doctor.evaluation.benchmark import Timing
from doctor.evaluation.build_cache import BuildCache
from doctor.evaluation.building import Builder
from doctor.evaluation.criteria import Criteria, Miss
from doctor.evaluation.evaluation import Candidate, Evaluation, size_of
from doctor.evaluation.hazards import Hazards
from doctor.evaluation.networks import NetworksBuilder
from doctor.evaluation.reference import Reference, observed, own_target
from doctor.evaluation.scorecard import Scorecard
from doctor.evaluation.sweeps import Sweeps
from doctor.evaluation.trials import Run, Trials, compare
from doctor.models.dataset import Dataset
from doctor.models.generation import networks_of
from doctor.models.model import Model
from doctor.report import Finding
from doctor.wording import gist, listed, title_of
from matrix.executor import Isolation
from matrix.session import Session
from probes.api.errors import BackendError
from probes.api.faults import Fault
from probes.api.models import RunnerConfig, Target, TensorSpec
from probes.api.outcome import Status
from probes.api.trials import Corner, Sample, Trial, TrialRequest
from probes.backends import BACKENDS
from probes.prediction.loop import DECODER
from probes.runtime.standalone import CORNERS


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
    #: By runtime: where a form of the model is wrong. A quantized form is not tried there, and inherits them.
    corners: dict[str, set[Corner]] = field(default_factory=lambda: defaultdict(set))
    build_cache: BuildCache | None = None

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
        if not model.generation:  # its edge cases are prompts, and its loop has had a control of its own
            model = observed(session, model, dataset)
            dataset = dataset.with_stress_cases(model)
        return cls(session, model, dataset, criteria, Reference(session, model, dataset, turns, restore_scales))

    def __post_init__(self) -> None:
        self.trials = Trials(self.session, self.dataset, self.reference.turns)
        self.sweeps = (
            self.reference.sweeps if self.dataset is self.reference.dataset else Sweeps(self.session, self.dataset)
        )
        self.hazards = Hazards(self.session, self.dataset, self.sweeps, self.criteria, self.caveats)
        self.scorecard = Scorecard(self.reference, self.criteria)
        self._narrowed = {self.model.inputs: self}

    @cached_property
    def networks(self) -> dict[str, Evaluator]:
        """Of a generative model that is to be converted. They only build: it is judged as a whole."""
        found = networks_of(self.session, self.model, self.dataset) if self.model.generation else {}
        return {
            name: Evaluator(self.session, *network, self.criteria, Reference(self.session, *network), self.caveats)
            for name, network in found.items()
        }

    @cached_property
    def builder(self) -> Builder:
        return NetworksBuilder(self, self.networks) if self.networks else Builder(self)

    def _request(self, config: RunnerConfig, model: Model, target: Target, criteria: Criteria) -> TrialRequest:
        request = self.scorecard.scored(self.trials.request(config, model, target, criteria), self.model)
        return (
            request._replace(decoder_calls=self.networks[DECODER].dataset.examples()[:1]) if self.networks else request
        )

    @property
    def own_target(self) -> Target:
        return own_target(self.model)

    @property
    def is_by_another_tool(self) -> bool:
        return self.model is not self.reference.model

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
        criteria = Criteria(self.criteria.gate, self.criteria.logits, self.criteria.native)
        return Evaluator(self.session, self.model, dataset, criteria, Reference(self.session, self.model, dataset))

    def _forgotten(self, candidate: Candidate) -> list[Fault]:
        """What the candidate's recipes would lose of the model's Python code, whatever this dataset shows."""
        frozen, own, found = self.reference.frozen, self.model.behaviour.faults, []
        if candidate.recipes:
            found += [fault for fault in own if fault.kind == "keeps-state"]
        if any(recipe.runs_on_example for recipe in candidate.recipes):
            found += [fault for fault in own if fault.kind == "frozen-value"]
        if any(recipe.traces for recipe in candidate.recipes):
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
        if not self.is_by_another_tool and candidate == Candidate(self.own_target) and self.reference.run:
            run = self.reference.run
            scored = run.trial._replace(scores=self.scorecard.original or None)
            evaluation.model, evaluation.run = self.model, run._replace(trial=scored)
            return self._judged(evaluation, criteria)
        _ = self.reference.method  # it also shows which edge cases the original takes, and so the converters may get
        if forgotten := self._forgotten(candidate):
            self.caveats += forgotten
            evaluation.may_need_fixed_axes = set(forgotten) <= set(self.reference.frozen.on_sizes)
            return evaluation.fail(Status.WRONG, forgotten)
        try:
            model = self.builder.build(candidate)
        except BackendError as error:
            if error.status is Status.SKIPPED:
                return Evaluation(Candidate(candidate.target), error.status, remark=error.message)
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
        config = self.trials.config(model, target, candidate.for_usual_size, candidate.disabled_passes)
        if BACKENDS[target.backend].needs_typed_graph and model.dtype != target.dtype:
            return self._simulate_float16(evaluation, config, criteria)
        request = self._request(config, model, target, criteria)
        if criteria.max_drop is not None:  # a few samples could not show so small a drop
            time_to_beat = math.inf
        evaluation.run = run = self.trials.run_once(request, model, time_to_beat)
        corners = {sample.corner for sample in request.edge_cases if sample.corner}
        if corners and run.error and run.error.is_fatal:
            request = request._replace(edge_cases=[sample for sample in request.edge_cases if not sample.corner])
            evaluation.run = self.trials.submit(self.trials.timed(request, time_to_beat), model.isolation)
            self.corners[config.runtime] |= set() if evaluation.run.error else corners
        return self._judged(evaluation, criteria)

    def verify(self, candidate: Candidate, model: Model, config: RunnerConfig, criteria: Criteria) -> Evaluation:
        """A model that is written already, in a fresh process."""
        request = self._request(config, model, candidate.target, criteria)
        request = request._replace(served=self.dataset.timed if config.script else None)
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

    def _hazards_of(self, model: Model, target: Target) -> list[Fault]:
        if not isinstance(self.builder, NetworksBuilder):
            return self.hazards.of(model, target)
        built = self.builder.networks_in(model)
        return [fault for name, one in self.networks.items() for fault in one.hazards.of(built[name], target)]

    def _frozen_calls(self, candidate: Candidate) -> Mapping[str, Fault]:
        may_be_frozen = self.is_by_another_tool or any(recipe.runs_on_example for recipe in candidate.recipes)
        return self.reference.frozen.shown_by if may_be_frozen else {}

    def _failed_on(self, evaluation: Evaluation, sample: Sample | None) -> list[Fault]:
        """The user's lines that explain a failure on this sample, if some do."""
        is_resized = bool(sample and sample.resized)
        evaluation.may_need_fixed_axes = is_resized or (sample is not None and sample != self.dataset.samples[0])
        fault = self._frozen_calls(evaluation.candidate).get(sample.expected) if sample else None
        return [fault] if fault else []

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
        if trial.scores:
            evaluation.scores = self.scorecard.in_order(trial.scores)
            trial = trial._replace(scores=evaluation.scores)
        evaluation.fidelity, evaluation.runs_as = trial.fidelity, trial.placement.runs_as
        if trial.milliseconds and not replayed:
            evaluation.timing = Timing(trial.milliseconds, trial.milliseconds)
        evaluation.warnings = [Fault("cpu-fallback", label=name, target=title) for name in trial.placement.on_cpu]
        evaluation.warnings += self._unproven_or_dropped(model)
        if why := gist(trial.placement.why_unwatched, 160):
            evaluation.warnings.append(Fault("not-examined", f"Its ops were not watched for overflow: {why}"))
        overflows = [Fault("float16-overflow", label=name) for name in trial.placement.overflows]
        if hazards := overflows or self._hazards_of(model, target):
            return evaluation.fail(Status.WRONG, hazards)
        criteria = replace(criteria, frozen_calls=tuple(self._frozen_calls(evaluation.candidate)))
        if miss := criteria.miss(self.model, target, trial):
            return self._missed(evaluation, miss)
        if reason := criteria.unproven(self.model, target, trial):
            return evaluation.fail(Status.SKIPPED, [Fault("nothing-compared", f"In {target.dtype}: {reason}.")], reason)
        corners = self.corners[run.config.runtime]
        corners.update(criteria.corners_missed(self.model, target, trial))
        evaluation.refuses = sorted(corners)
        if cases := [f"{one.input} has {CORNERS[one.kind]}" for one in evaluation.refuses]:
            evaluation.warnings.append(Fault("wrong-in-a-corner", f"Where {listed(cases, 'or')}.", target=title))
        evaluation.status = Status.UNVERIFIED if replayed else Status.EMULATED if evaluation.runs_as else Status.OK
        return evaluation

    def metric_warnings(self, evaluation: Evaluation) -> list[Finding]:
        is_by_metric = evaluation.is_right and not self.criteria.is_exact(self.model, evaluation.target)
        return list(self.scorecard.warnings(evaluation.scores)) if is_by_metric else []

    def _unproven_or_dropped(self, model: Model) -> list[Fault]:
        """What a converted model that is right still lacks."""
        found = list(self.reference.frozen.unproven) if model.limits else []
        if self.is_by_another_tool and not model.limits:
            detail = "No call reached the other side of a decision here, so nothing shows that it was kept."
            found += [Fault("not-examined", detail, where=fault.where) for fault in self.reference.frozen.unreached]
        graph = next((one.graph for one in model.lineage[:-1] if one.graph), None)
        kept = {spec.name for spec in graph.inputs} if graph else set()
        if graph and (unread := [f"'{spec.name}'" for spec in model.inputs if spec.name not in kept]):
            found.append(Fault("dropped-input", f"The export has no {', '.join(unread)}, which changed no result."))
        return found
