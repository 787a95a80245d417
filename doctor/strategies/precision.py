"""Build and judge each planned target. Whatever can no longer win is not refined."""

import math
from collections.abc import Sequence
from importlib.util import find_spec

from doctor.evaluation import explaining, scores
from doctor.evaluation.benchmark import LEAST_GAIN, BenchmarkError, Timing, benchmark
from doctor.evaluation.building import saved
from doctor.evaluation.evaluation import Candidate, Evaluation
from doctor.evaluation.planning import Plan, Planner
from doctor.strategies.goal import Problem
from doctor.strategies.quantizing import QuantizerSearch
from doctor.strategies.repair import Repair
from doctor.strategies.routes import RouteSearch
from doctor.wording import size, title_of
from probes.api.faults import Fault
from probes.api.models import MODULE, ONNX, Target
from probes.api.outcome import Status
from probes.api.recipes import Quantizer, Tuner
from probes.backends import BACKENDS

#: With less than this share of the best speed so far, a candidate is verified only briefly.
_LOSES_BY_FAR = 0.8
_ROUNDS = 3
#: A loss of this many dB is no matter of rounding.
_BROKEN_DB = 10.0
_SHARE_OF_FLOAT32 = {"float16": 1 / 2, "bfloat16": 1 / 2, "int8": 1 / 4, "int4": 1 / 8}


def _is_broken_beside(one: Evaluation, other: Evaluation) -> bool:
    return not (one.fidelity and other.fidelity) or one.fidelity.snr_db < other.fidelity.snr_db - _BROKEN_DB


class PrecisionSearch(RouteSearch):
    #: How much of a quantized model's work a mix may keep in float, whatever the other paths cost.
    most_float_share = math.inf

    def __init__(self, problem: Problem, planner: Planner) -> None:
        super().__init__(problem.evaluator)
        self._problem, self.planner, self.by_size = problem, planner, problem.goal.aim == "size"
        self.say = problem.say
        #: The best for each plan.
        self.found: list[Evaluation] = []
        self._refinements: list[Evaluation] = []
        #: The tuned models that beat the plain ones, and so are what gets quantized.
        self._faster_bases: dict[Evaluation, Evaluation] = {}
        self._inaccurate_at_any_size: set[Target] = set()
        self._too_slow: set[Evaluation] = set()
        self.is_cut_short = False
        #: What the others are timed against: the original on its own backend, or else its first form that works.
        self.baseline: Evaluation | None = None

    def passes(self, evaluation: Evaluation) -> bool:
        return evaluation.works(self.evaluator.criteria.native) and bool(evaluation.fidelity and evaluation.timing)

    def everything(self) -> list[Evaluation]:
        """With the tries of a quantizer that were not its best."""
        return list(dict.fromkeys([*self.found, *self._refinements]))

    def must_stop(self) -> bool:
        """The budget holds once there is something to keep."""
        self.is_cut_short |= self._problem.budget.is_spent and any(map(self.passes, self.found))
        return self.is_cut_short

    def notes(self) -> list[str]:
        return [f"The search stopped at its budget of {self._problem.budget.seconds:g} s."] if self.is_cut_short else []

    def cost(self, evaluation: Evaluation | None) -> float:
        return evaluation.cost(self.by_size) if evaluation else math.inf

    def best(self) -> Evaluation | None:
        """So far."""
        return min(filter(self.passes, self.found), key=self.cost, default=None)

    def _speedup(self, one: Evaluation, other: Evaluation) -> float:
        """Timed in turns, since either's own timing may have met another program."""
        assert one.run and other.run
        try:
            timings = benchmark(
                self.evaluator.session, [other.run.config, one.run.config], self.evaluator.dataset.timed, _ROUNDS
            )
        except BenchmarkError:
            return 0.0
        for evaluation, timing in zip((other, one), timings, strict=True):
            evaluation.timing = (
                Timing(timing.best, timing.best) if timing.best < evaluation.cost(by_size=False) else evaluation.timing
            )
        return timings[1].speedup

    def beats(self, one: Evaluation, other: Evaluation) -> bool:
        return self._speedup(one, other) > LEAST_GAIN

    def could_win(self, evaluation: Evaluation) -> bool:
        """If it were accurate enough."""
        if not (best := self.best()) or (self.by_size and evaluation.size < best.size):
            return True
        if self.by_size or not evaluation.timing:
            return not self.by_size
        if evaluation in self._too_slow:
            return False
        if LEAST_GAIN * self.cost(evaluation) < self.cost(best) or (speedup := self._speedup(evaluation, best)) > 1:
            return True
        if speedup > _LOSES_BY_FAR and self._speedup(evaluation, best) > 1:  # a close loss may be noise
            return True
        self._too_slow.add(evaluation)
        return False

    def _announced(self, evaluation: Evaluation) -> Evaluation:
        """Without its speed, which only the final settles."""
        path, figures = evaluation.measured_path(), ""
        if evaluation.fidelity:
            figures = ", ".join(
                filter(None, (scores.headline(evaluation.scores), size(evaluation.size), f"{path.snr_db} dB"))
            )
        self.say(f"{path.id}: {'; '.join(filter(None, (figures, path.reason)))}")
        return evaluation

    def evaluate(self, candidate: Candidate) -> Evaluation:
        """The fixed size is our own setting, so what fails with it is tried again without."""
        if BACKENDS[candidate.target.backend].prefers_fixed_axes:
            return self._announced(super().evaluate(candidate))
        to_beat = math.inf if self.by_size else self.cost(self.best()) / _LOSES_BY_FAR
        is_as_given = candidate.target == self.evaluator.own_target
        evaluation = self.evaluator.evaluate(candidate._replace(for_usual_size=not is_as_given), time_to_beat=to_beat)
        if evaluation.run and evaluation.status in (Status.UNSUPPORTED, Status.WRONG, Status.CRASHED):
            evaluation = self._without_fixed_size(evaluation, candidate, to_beat)
        return self._announced(evaluation)

    def _without_fixed_size(self, fixed: Evaluation, candidate: Candidate, time_to_beat: float) -> Evaluation:
        """Once a quantizer has been as inaccurate both ways, its later tries are spared that."""
        if fixed.miss and candidate.target in self._inaccurate_at_any_size:
            return fixed
        dynamic = self.evaluator.evaluate(candidate, time_to_beat=time_to_beat)
        if dynamic.is_right and _is_broken_beside(fixed, dynamic):
            dynamic.warnings.append(Fault("tuning-bug", fixed.path().reason, target=title_of(candidate.target)))
        if candidate.target.quantization and fixed.miss and dynamic.miss and not _is_broken_beside(fixed, dynamic):
            self._inaccurate_at_any_size.add(candidate.target)
            return fixed
        return dynamic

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
        """A backend's own converter gives another graph than an export does, so for speed both are timed.

        The converter's wins a tie, since the backend's quantizer knows its patterns better.
        """
        backend, routes = BACKENDS[target.backend], self.routes_to(target)
        candidates = [Candidate(target, whole) for route in routes for whole in saved(route, backend)]
        tried = self.first_that_passes(candidates)
        has_own = any(recipe in backend.converters() for route in routes for recipe in route)
        if has_own and len(tried) == 1 and tried[0].candidate.recipes == candidates[0].recipes and not self.by_size:
            tried += map(self.evaluate, candidates[1:2])
        if passing := [one for one in tried if self.passes(one)]:
            best = passing[0] if len(passing) > 1 and self.beats(passing[0], passing[-1]) else passing[-1]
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

    def _tuned(self, plan: Plan, tuner: Tuner) -> Evaluation:
        target, base, best = plan.target, self.base(plan.target.backend, plan.target.device), self.best()
        if not base.is_right:
            return self.without_base(plan, base)
        if tuner.is_slow and best and best.target[:2] != target[:2]:
            remark = f"{best.path().id} is faster than {target.backend}; --backend {target.backend} tries it"
            return Evaluation(Candidate(target), Status.SKIPPED, remark=remark)
        start = base.candidate._replace(recipes=()) if tuner.takes == MODULE else base.candidate
        has_work = self.evaluator.model.behaviour.has_attention or not tuner.needs_attention
        evaluation = self.evaluate(start.then(target, tuner)) if has_work else self.evaluate(start.then(target))
        if has_work and not self.passes(evaluation) and self.planner.can_fix_size(base.target):
            evaluation = self.evaluate(base.candidate.then(target))
        if self.passes(evaluation) and self.beats(evaluation, base):
            self._faster_bases[base] = evaluation
        return evaluation

    def _base_to_quantize(self, base: Evaluation) -> Evaluation:
        return self._faster_bases.get(base, base)

    def quantized(self, plan: Plan, base: Evaluation, quantizer: Quantizer) -> Evaluation:
        search = QuantizerSearch(self, plan.target, self._base_to_quantize(base))
        best = search.run(quantizer)
        self._refinements += [one for one in search.tried if one.miss]
        # Another device's result may have the very same files.
        needed = {model for one in (*self.found, best, base) if one.model for model in one.model.lineage}
        needed.update(one.model for one in self._faster_bases.values() if one.model)
        for model in {model for one in search.tried if one.model for model in one.model.lineage} - needed:
            self.evaluator.builder.discard(model)
        return best

    def run(self, plan: Plan) -> Evaluation:
        return self._tuned(plan, plan.tuner) if plan.tuner else super().run(plan)

    def with_their_bases(self) -> list[tuple[Evaluation, Evaluation]]:
        """Each lower precision that ran, with the float32 model that it was made from."""
        lower = [one for one in self.found if one.timing and one.target.dtype != self.evaluator.model.dtype]
        runtimes = [Target(BACKENDS[one.target.backend].runtime, one.target.device, "float32") for one in lower]
        bases = [(one, self.bases.get(runtime)) for one, runtime in zip(lower, runtimes, strict=True)]
        return [(one, self._base_to_quantize(base) if one.target.quantization else base) for one, base in bases if base]

    def _not_worth_an_export(self, target: Target) -> str:
        """For a generative model, each of whose exports takes minutes. The reason, or nothing."""
        model, best = self.evaluator.model, self.best()
        if not (model.generation and best and best.target.quantization):
            return ""
        if self.by_size:
            least = model.weight_bytes * _SHARE_OF_FLOAT32.get(target.dtype, 1)
            return f"its weights alone would outweigh {best.path().id}" if least > best.size else ""
        is_fused = BACKENDS[best.target.backend].decoder_builder() in best.candidate.recipes
        is_rival = target.device == best.target.device and target.backend != best.target.backend
        if is_fused and is_rival and target.backend not in self._problem.filters.backends:
            return f"{best.path().id} passes with fused attention, which it lacks; --backend {target.backend} tries it"
        return ""

    def run_all(self, plans: Sequence[Plan]) -> None:
        reference = self.evaluator.own_target
        if self.evaluator.reference.run:
            original = self.evaluator.evaluate(Candidate(reference))
            self.baseline = original if original.timing else None
            if self.baseline is None:
                self.base(reference.backend, reference.device)
        for plan in plans:
            why_not = "the budget was spent" if self.must_stop() else self._not_worth_an_export(plan.target)
            skipped = Evaluation(Candidate(plan.target), Status.SKIPPED, remark=why_not)
            self.found.append(skipped if why_not else self.run(plan))
