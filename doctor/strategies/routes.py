"""Find the route by which a model reaches each runtime in its own precision, and derive the other targets from it."""

from dataclasses import replace

from doctor.evaluation.building import Route, routes, saved
from doctor.evaluation.evaluation import Candidate, Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.planning import Plan
from doctor.strategies import axes
from probes.api.models import Target
from probes.api.outcome import Status
from probes.api.recipes import Quantizer
from probes.backends import BACKENDS


class RouteSearch:
    """The first route that works decides. ``PrecisionSearch`` goes on from there."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self._bases: dict[Target, Evaluation] = {}

    def routes_to(self, target: Target) -> list[Route]:
        """Those whose packages are installed."""
        installed = self.evaluator.session.stack.packages
        found = routes(self.evaluator.model.spec.format, BACKENDS[target.backend])
        return [route for route in found if all(name in installed for recipe in route for name in recipe.packages)]

    def evaluate(self, candidate: Candidate) -> Evaluation:
        if BACKENDS[candidate.target.backend].prefers_fixed_axes:
            return axes.with_most_axes(self.evaluator, candidate, self.evaluator.criteria)[-1]
        return self.evaluator.evaluate(candidate)

    def best_route(self, target: Target) -> Evaluation:
        """If none works: a failure that names nodes, by the backend's own converter if there is one."""
        failures, own = [], BACKENDS[target.backend].converters()
        for route in self.routes_to(target):
            if (evaluation := self.evaluate(Candidate(target, route))).is_right:
                return evaluation
            failures.append(evaluation)
        named = [one for one in map(self.evaluator.explain, failures) if any(fault.place for fault in one.faults)]
        return next((one for one in named if set(own) & set(one.candidate.recipes)), (named or failures)[0])

    def base(self, backend: str, device: str) -> Evaluation:
        """The model in its own precision on that backend's runtime."""
        target = Target(BACKENDS[backend].runtime, device, self.evaluator.model.dtype)
        if target not in self._bases:
            self._bases[target] = self.best_route(target)
        return self._bases[target]

    def without_base(self, plan: Plan, base: Evaluation) -> Evaluation:
        """What blocks the model in float32 blocks it here too."""
        hazards = self.evaluator.hazards(base.model, plan.target) if base.model else []
        return Evaluation(Candidate(plan.target)).fail(base.status, [*base.faults, *hazards], base.remark)

    def quantized(self, plan: Plan, base: Evaluation, quantizer: Quantizer) -> Evaluation:
        """7-bit weights cannot saturate, and 8-bit ones are finer."""
        route = saved(base.candidate.recipes, BACKENDS[base.target.backend])[0]
        first = self.evaluate(Candidate(plan.target, (*route, replace(quantizer, seven_bits=True))))
        if first.status is not Status.WRONG:
            return first
        second = self.evaluate(Candidate(plan.target, (*route, quantizer)))
        return second if second.is_right else first

    def retyped(self, plan: Plan, base: Evaluation) -> Evaluation:
        """float16 on a backend whose graph must say so."""
        return self.evaluate(Candidate(plan.target, base.candidate.recipes))

    def run(self, plan: Plan) -> Evaluation:
        target, backend = plan.target, BACKENDS[plan.target.backend]
        if target.dtype == self.evaluator.model.dtype:
            return self.base(target.backend, target.device)
        if backend.prefers_fixed_axes:  # its converter narrows the model itself
            return self.best_route(target)
        base = self.base(target.backend, target.device)
        if not base.is_right:  # an NPU has no float32, so its models come from the CPU's
            base = self.base(target.backend, "cpu")
        if not base.is_right:
            return self.without_base(plan, base)
        if plan.quantizer:
            return self.quantized(plan, base, plan.quantizer)
        as_it_is = Candidate(target, base.candidate.recipes)
        evaluation = self.retyped(plan, base) if backend.needs_typed_graph else self.evaluate(as_it_is)
        if evaluation.status is Status.OK and plan.runs_as:  # the cells know what a runtime may not tell
            evaluation.status, evaluation.runs_as = Status.EMULATED, plan.runs_as
        return evaluation
