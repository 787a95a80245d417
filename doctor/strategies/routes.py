"""Find the route by which a model reaches each runtime in its own precision, and derive the other targets from it."""

from collections.abc import Sequence
from dataclasses import replace

from doctor.evaluation import explaining
from doctor.evaluation.building import Route, routes, saved
from doctor.evaluation.evaluation import Candidate, Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.planning import Plan
from doctor.strategies import axes
from doctor.wording import pip
from probes.api.faults import Fault
from probes.api.models import BATCH, MODULE, Target
from probes.api.outcome import Status
from probes.api.recipes import Quantizer, Recipe
from probes.backends import BACKENDS
from probes.backends.coreml.recipes import Convert


class RouteSearch:
    """The first route that works decides. ``PrecisionSearch`` goes on from there."""

    def __init__(self, evaluator: Evaluator, oldest_os: int = 0) -> None:
        self.evaluator, self._oldest_os = evaluator, oldest_os
        self.bases: dict[Target, Evaluation] = {}

    def routes_to(self, target: Target) -> list[Route]:
        """Those whose packages are installed."""
        installed = self.evaluator.session.stack.packages
        found = routes(self.evaluator.model.spec.format, BACKENDS[target.backend])
        found = ((Convert(oldest_os=self._oldest_os),) if route == (Convert(),) else route for route in found)
        return [route for route in found if all(name in installed for recipe in route for name in recipe.packages)]

    def _lacks_packages(self, recipe: Recipe, install: str = "install") -> bool:
        """If so, the report will say which."""
        session = self.evaluator.session
        if lacking := [name for name in recipe.packages if name not in session.stack.packages]:
            command = pip(session.environment, f"{install} {' '.join(lacking)}")
            self.evaluator.caveats.append(Fault("route-not-tried", f"The route {recipe.describe()} needs: {command}"))
        return bool(lacking)

    def _note_lacking_packages(self, target: Target) -> None:
        """Once a route has failed, the user must know that there is another."""
        every = routes(self.evaluator.model.spec.format, BACKENDS[target.backend])
        for recipe in (recipe for route in every for recipe in route):
            self._lacks_packages(recipe)

    def evaluate(self, candidate: Candidate) -> Evaluation:
        if BACKENDS[candidate.target.backend].prefers_fixed_axes:
            return axes.with_most_axes(self.evaluator, candidate, self.evaluator.criteria)[-1]
        return self.evaluator.evaluate(candidate)

    def passes(self, evaluation: Evaluation) -> bool:
        return evaluation.is_right

    def first_that_passes(self, candidates: Sequence[Candidate]) -> list[Evaluation]:
        """Each try, up to that one. A route that this release does not have is no try."""
        tried = []
        for candidate in candidates:
            tried.append(self.evaluate(candidate))
            if self.passes(tried[-1]):
                break
        return [one for one in tried if one.model or one.status is not Status.SKIPPED] or tried

    def with_fewer_axes(self, failures: Sequence[Evaluation]) -> Evaluation | None:
        """A result that refuses other sizes, by a route that failed only on those."""
        target = failures[0].target
        self._note_lacking_packages(target)
        model = self.evaluator.model
        if model.spec.format != MODULE or model.generation or BACKENDS[target.backend].prefers_fixed_axes:
            return None
        for inputs in axes.fewer(self.evaluator):
            hopeful = [one for one in failures if one.may_need_fixed_axes]
            failures = self.first_that_passes([one.candidate._replace(inputs=inputs) for one in hopeful])
            if failures and self.passes(found := failures[-1]):
                is_promised = BATCH in found.fixed_axes or not self.evaluator.model.has_guessed_axes
                if is_promised and not (hopeful[0].miss or any(fault.where for fault in hopeful[0].faults)):
                    found.warnings += explaining.explain(self.evaluator, hopeful[0]).faults
                return found
        return None

    def most_telling(self, failures: Sequence[Evaluation]) -> Evaluation:
        """A failure that names a line, or else nodes, by the backend's own converter if there is one."""
        own = BACKENDS[failures[0].target.backend].converters()
        if with_line := [one for one in failures if any(fault.where for fault in one.faults)]:
            return with_line[0]
        named = [
            one
            for one in (explaining.explain(self.evaluator, one) for one in failures)
            if any(fault.place for fault in one.faults)
        ]
        return next((one for one in named if set(own) & set(one.candidate.recipes)), (named or failures)[0])

    def note_silent_failures(self, tried: Sequence[Evaluation]) -> None:
        """The user's own export would take the first route, and nothing would tell them that it is wrong."""
        if tried[0].miss and tried[0].candidate.recipes and self.evaluator.model.spec.format == MODULE:
            faults = explaining.explain(self.evaluator, tried[0]).faults
            title = f"The route {' '.join(tried[0].steps()[:1]) or 'by tracing'}"
            self.evaluator.caveats += [one._replace(target=title) if one.target else one for one in faults]

    def best_route(self, target: Target) -> Evaluation:
        tried = self.first_that_passes([Candidate(target, route) for route in self.routes_to(target)])
        if found := tried[-1] if self.passes(tried[-1]) else self.with_fewer_axes(tried):
            self.note_silent_failures(tried)
            return found
        return self.most_telling(tried)

    def _by_decoder_builder(self, target: Target) -> Evaluation | None:
        """If it passes, no export is tried."""
        backend, generation = BACKENDS[target.backend], self.evaluator.model.generation
        builder = backend.decoder_builder()
        if not (builder and generation and generation.is_llama_like and target.device == "cpu"):
            return None
        # Its package would put the CPU build of the runtime over another one.
        has_cpu_build = backend.module in self.evaluator.session.stack.packages
        if self._lacks_packages(builder, "install" if has_cpu_build else "install --no-deps"):
            return None
        evaluation = self.evaluate(Candidate(target, saved((builder,), backend)[0]))
        return evaluation if self.passes(evaluation) else None

    def base(self, backend: str, device: str) -> Evaluation:
        """The model in its own precision on that backend's runtime."""
        target = Target(BACKENDS[backend].runtime, device, self.evaluator.model.dtype)
        if target not in self.bases:
            self.bases[target] = self._by_decoder_builder(target) or self.best_route(target)
        return self.bases[target]

    def without_base(self, plan: Plan, base: Evaluation) -> Evaluation:
        """What blocks the model in float32 blocks it here too."""
        hazards = self.evaluator.hazards.of(base.model, plan.target) if base.model else []
        return Evaluation(Candidate(plan.target)).fail(base.status, [*base.faults, *hazards], base.remark)

    def quantized(self, plan: Plan, base: Evaluation, quantizer: Quantizer) -> Evaluation:
        """7-bit weights cannot saturate, and 8-bit ones are finer."""
        route = saved(base.candidate.recipes, BACKENDS[base.target.backend])[0]
        in_float = base.candidate._replace(recipes=route)
        if not quantizer.quantization.rounds_activations:
            return self.evaluate(in_float.then(plan.target, quantizer))
        first = self.evaluate(in_float.then(plan.target, replace(quantizer, seven_bits=True)))
        if first.status is not Status.WRONG:
            return first
        second = self.evaluate(in_float.then(plan.target, quantizer))
        return second if second.is_right else first

    def retyped(self, plan: Plan, base: Evaluation) -> Evaluation:
        """float16 on a backend whose graph must say so."""
        return self.evaluate(base.candidate.then(plan.target))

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
        evaluation = (
            self.retyped(plan, base) if backend.needs_typed_graph else self.evaluate(base.candidate.then(target))
        )
        if evaluation.status is Status.OK and plan.runs_as:  # the cells know what a runtime may not tell
            evaluation.status, evaluation.runs_as = Status.EMULATED, plan.runs_as
        return evaluation
