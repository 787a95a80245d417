"""Build and judge each planned target. A fast int8 that is too inaccurate is tried again with more layers in float."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec

from doctor.evaluation import explaining, scores
from doctor.evaluation.building import saved
from doctor.evaluation.evaluation import Candidate, Evaluation
from doctor.evaluation.planning import Plan, Planner
from doctor.strategies.goal import Problem
from doctor.strategies.refinement import refinements
from doctor.strategies.repair import Repair
from doctor.strategies.routes import RouteSearch
from doctor.wording import gist, size, title_of
from matrix.selection import HEAVY_OPS
from probes.api.errors import BackendError
from probes.api.faults import Fault
from probes.api.models import ONNX, Target
from probes.api.outcome import Status
from probes.api.recipes import Quantizer
from probes.backends import BACKENDS
from probes.scenarios import SCENARIOS

_SATURATION, _NO_LAYER = "int8_saturation", "the model has no layer that it would quantize"
#: With less than this share of the best speed so far, a candidate is verified only briefly.
_LOSES_BY_FAR = 0.8
#: With less than this share, one that is too inaccurate is not refined.
_LOSES = 0.95
#: A loss of this many dB is no matter of rounding.
_BROKEN_DB = 10.0


def _is_broken_beside(one: Evaluation, other: Evaluation) -> bool:
    return not (one.fidelity and other.fidelity) or one.fidelity.snr_db < other.fidelity.snr_db - _BROKEN_DB


class PrecisionSearch(RouteSearch):
    def __init__(self, problem: Problem, planner: Planner) -> None:
        super().__init__(problem.evaluator)
        self._problem, self._planner, self._by_size = problem, planner, problem.goal.aim == "size"
        #: The best for each plan.
        self.found: list[Evaluation] = []
        self._refinements: list[Evaluation] = []
        self._is_cut_short = False
        #: What the others are timed against: the original on its own backend, or else its first form that works.
        self.baseline: Evaluation | None = None

    def passes(self, evaluation: Evaluation) -> bool:
        return evaluation.works(self.evaluator.criteria.native) and bool(evaluation.fidelity and evaluation.timing)

    def everything(self) -> list[Evaluation]:
        """With the tries of a quantizer that were not its best."""
        return list(dict.fromkeys([*self.found, *self._refinements]))

    def _must_stop(self) -> bool:
        """The budget holds once there is something to keep."""
        self._is_cut_short |= self._problem.budget.is_spent and any(map(self.passes, self.found))
        return self._is_cut_short

    def notes(self) -> list[str]:
        return (
            [f"The search stopped at its budget of {self._problem.budget.seconds:g} s."] if self._is_cut_short else []
        )

    def _best_milliseconds(self) -> float:
        return min((one.timing.best for one in self.found if one.timing and self.passes(one)), default=math.inf)

    def _could_win(self, evaluation: Evaluation) -> bool:
        if self._by_size:
            return all(evaluation.size < other.size for other in self.found if self.passes(other))
        return not evaluation.timing or _LOSES * evaluation.timing.best < self._best_milliseconds()

    def _announced(self, evaluation: Evaluation) -> Evaluation:
        """Without its speed, which only the final settles."""
        path, figures = evaluation.measured_path(), ""
        if evaluation.fidelity:
            figures = ", ".join(
                filter(None, (scores.headline(evaluation.scores), size(evaluation.size), f"{path.snr_db} dB"))
            )
        self._problem.say(f"{path.id}: {'; '.join(filter(None, (figures, path.reason)))}")
        return evaluation

    def evaluate(self, candidate: Candidate) -> Evaluation:
        """The fixed size is our own setting, so what fails with it is tried again without."""
        if BACKENDS[candidate.target.backend].prefers_fixed_axes:
            return self._announced(super().evaluate(candidate))
        to_beat = math.inf if self._by_size else self._best_milliseconds() / _LOSES_BY_FAR
        evaluation = self.evaluator.evaluate(candidate._replace(for_usual_size=True), time_to_beat=to_beat)
        if evaluation.run and evaluation.status in (Status.UNSUPPORTED, Status.WRONG, Status.CRASHED):
            fixed, evaluation = evaluation, self.evaluator.evaluate(candidate, time_to_beat=to_beat)
            if evaluation.is_right and _is_broken_beside(fixed, evaluation):
                evaluation.warnings.append(Fault("tuning-bug", fixed.path().reason, target=title_of(candidate.target)))
        return self._announced(evaluation)

    def _repaired(self, target: Target, tried: Sequence[Evaluation]) -> Evaluation | None:
        """By the first route that gave an ONNX graph, if any did."""
        backend, started = BACKENDS[target.backend], [one.candidate.recipes[:-1] for one in tried if one.model]
        has_graph = (route for route in started if route and route[-1].gives == ONNX)
        route = () if self.evaluator.model.graph else next(has_graph, None)
        if route is None or not find_spec("onnx_ir"):
            return None
        return self.evaluate(Candidate(target, saved((*route, Repair(target)), backend)[0]))

    def _without_bad_pass(self, tried: Sequence[Evaluation]) -> Evaluation | None:
        cured = next(filter(None, (explaining.without_bad_pass(self.evaluator, one) for one in tried)), None)
        return cured and self._announced(cured)

    def best_route(self, target: Target) -> Evaluation:
        """A backend's own converter gives another graph than an export does, so for speed both are timed."""
        backend, routes = BACKENDS[target.backend], self.routes_to(target)
        candidates = [Candidate(target, whole) for route in routes for whole in saved(route, backend)]
        tried = self.first_that_passes(candidates)
        has_own = any(recipe in backend.converters() for route in routes for recipe in route)
        if has_own and len(tried) == 1 and not self._by_size:
            tried += map(self.evaluate, candidates[1:2])
        if passing := [one for one in tried if self.passes(one)]:
            best = min(passing, key=lambda one: one.timing.best if one.timing else math.inf)
        elif cured := self._without_bad_pass(tried):
            best = cured
        elif (repaired := self._repaired(target, tried)) and (self.passes(repaired) or self.evaluator.model.graph):
            best = repaired
        else:
            telling = (one for one in tried if one.fidelity or any(fault.where for fault in one.faults))
            best = self.with_fewer_axes(tried) or next(telling, tried[0])
        if self.passes(best):
            self.note_silent_failures(tried)
        if self.baseline is None and self.passes(best):
            self.baseline = best
        return best

    def without_base(self, plan: Plan, base: Evaluation) -> Evaluation:
        if base not in self.found:  # the filters leave it out, so nothing else would say why
            self.evaluator.caveats += explaining.explain(self.evaluator, base).faults
        return Evaluation(Candidate(plan.target), Status.SKIPPED, remark=f"{base.path().id} is already {base.status}")

    def retyped(self, plan: Plan, base: Evaluation) -> Evaluation:
        return self.evaluate(base.candidate.then(plan.target, Repair(plan.target)))

    def _float_dtypes(self, target: Target) -> list[str]:
        """What is not quantized runs in the device's own default, if that is narrower and real, or else in float32."""
        runtime = BACKENDS[target.backend].runtime
        device = self.evaluator.session.backend(runtime).device(target.device)
        if device and device.default_dtype:
            heavy = self._planner.outcomes(Target(runtime, target.device, device.default_dtype), HEAVY_OPS)
            if heavy and all(outcome.status is Status.OK for outcome in heavy):
                return [device.default_dtype, "float32"]
        return ["float32"]

    def _saturates(self, device: str) -> bool:
        """Whether 8-bit products overflow there. If its cell cannot run, that is taken to be so."""
        return not all(self._planner.outcomes(Target(SCENARIOS[_SATURATION].backend, device, "int8"), [_SATURATION]))

    def _with_quantizer(self, target: Target, base: Evaluation, quantizer: Quantizer) -> Evaluation:
        for dtype in self._float_dtypes(target):
            candidate = base.candidate.then(target._replace(float_dtype=dtype), quantizer)
            if self.passes(evaluation := self.evaluate(candidate)):
                break
        return evaluation

    def _refined(self, target: Target, base: Evaluation, quantizer: Quantizer) -> Iterator[Evaluation]:
        """First the settings that cost no speed. The most faithful of them then keeps more and more in float."""
        assert base.model
        layers = self.evaluator.session.executor(quantizer.tool, "Building").run(quantizer.layers, base.model.spec)
        ladder = refinements(replace(quantizer, smallest=self._by_size), layers)
        if (first := next(ladder, None)) is None:
            return
        reached: dict[Quantizer, float] = {}

        def tried(settings: Sequence[Quantizer]) -> Iterator[Evaluation]:
            for one in settings:
                evaluation = self._with_quantizer(target, base, one)
                reached[one] = evaluation.fidelity.snr_db if evaluation.fidelity else -math.inf
                yield evaluation

        # 7-bit weights cannot saturate, and 8-bit ones are finer.
        saturates = quantizer.quantization.rounds_activations and self._saturates(target.device)
        yield from tried([replace(first, seven_bits=True), first] if saturates else [first])
        yield from tried(max(reached, key=reached.__getitem__).alternatives(layers))
        best = max(reached, key=reached.__getitem__)
        yield from tried([replace(best, keep=one.keep, keep_description=one.keep_description) for one in ladder])

    def quantized(self, plan: Plan, base: Evaluation, quantizer: Quantizer) -> Evaluation:
        tried: list[Evaluation] = []
        closest = Evaluation(Candidate(plan.target), Status.SKIPPED, remark=_NO_LAYER)
        try:
            for evaluation in self._refined(plan.target, base, quantizer):
                if self.passes(evaluation):
                    return evaluation
                tried.append(evaluation)
                self._refinements.append(evaluation)
                closest = max(tried, key=lambda one: one.fidelity.snr_db if one.fidelity else -math.inf)
                for model in (one.model for one in tried if one.model and one is not closest):
                    self.evaluator.builder.discard(model)
                if self._must_stop():
                    break
                # One slow timing after a fast one may be another program's doing. And a setting that an older
                # tool lacks is no reason to give up what it does build.
                if closest.status is not Status.WRONG or not any(
                    map(self._could_win, [one for one in tried if one.run][-2:])
                ):
                    break
        except BackendError as error:
            return self._announced(Evaluation(Candidate(plan.target), error.status, remark=gist(error.message, 160)))
        return closest

    def run_all(self, plans: Sequence[Plan]) -> None:
        reference = self.evaluator.own_target
        if self.evaluator.reference.run:
            original = self.evaluator.evaluate(Candidate(reference))
            self.baseline = original if original.timing else None
            if self.baseline is None:
                self.base(reference.backend, reference.device)
        for plan in plans:
            skipped = Evaluation(Candidate(plan.target), Status.SKIPPED, remark="the budget was spent")
            self.found.append(skipped if self._must_stop() else self.run(plan))
