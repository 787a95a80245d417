"""Which targets ``optimize`` builds, and in which order."""

import sys
from collections.abc import Sequence

from doctor.evaluation import ranking
from doctor.evaluation.planning import Plan, Planner, on_its_runtime
from doctor.evaluation.results import ModelResult
from doctor.strategies.goal import Problem
from doctor.wording import count, gist
from matrix import atlas
from matrix.errors import UsageError
from matrix.selection import HEAVY_OPS
from matrix.target_machine import TargetMachine
from probes.api.backend import Backend
from probes.api.models import MODULE, Quantization, Target
from probes.api.outcome import FAILURES, Status
from probes.api.recipes import Quantizer, Tuner
from probes.backends import BACKENDS
from probes.backends.torch import BACKEND as TORCH
from probes.dtypes import HALVES


class _Planner(Planner):
    def _not_for(self, machine: TargetMachine, target: Target) -> str:
        runtime = BACKENDS[BACKENDS[target.backend].runtime]
        here, there = self.session.backend(runtime.name), machine.backend(runtime.name)
        if here.problem:
            return f"it cannot be verified here: {gist(here.problem, 100)}"
        is_older = atlas.parse_version(there.version)[:2] < atlas.parse_version(here.version)[:2]
        if runtime.savers() and is_older and not (there.problem or machine.is_built_in):
            return f"{runtime.title} {there.version} there may not open what {here.version} saves"
        return ""

    def _unsuited_there(self, plan: Plan) -> str:
        """A lower precision is built only where its products are known to run in it."""
        target = on_its_runtime(plan.target)
        if target.backend == TORCH.name and target.device != "cpu":
            return "a saved torch model is tied to the device that it was saved on"
        if target.dtype == self.model.dtype:
            return ""
        if target.backend == TORCH.name and self.needs_gain:
            return f"on many a CPU it is far slower than float32; --dtype {target.dtype} builds it"
        heavy = self.outcomes(target, [op for op in HEAVY_OPS if op in self.ops] or HEAVY_OPS[:1])
        must_gain = self.needs_gain and target.quantization is not Quantization.WEIGHTS
        unfit = [one for one in heavy if one.status in FAILURES or (must_gain and one.status is not Status.OK)]
        if target.quantization and target.device != "cpu" and not self.filters.dtypes:
            return f"its kernels are a CPU's; --dtype {target.dtype} builds it"
        if unfit and unfit[0].runs_as:
            return f"no gain: {unfit[0].cell.id} runs as {unfit[0].runs_as}"
        return f"{unfit[0].cell.id} is {unfit[0].status if unfit[0].status in FAILURES else 'unknown'}" if unfit else ""

    def rule_out(self, target: Target) -> str:
        backend = BACKENDS[target.backend]
        if self.machine and (reason := self._not_for(self.machine, target)):
            return reason
        if backend.platform not in ("", sys.platform):
            return f"it cannot be run here; --backend {backend.name} converts for it"
        if self.model.generation and backend.prefers_fixed_axes:
            return "its sizes are fixed, and a cache grows"
        if self.model.generation and target.quantization is Quantization.DYNAMIC:
            return "all the tokens of a call would share one range, so its error would depend on the call"
        if self.model.generation and target.quantization is Quantization.STATIC:
            return "its ranges would come from a few steps, and must hold for a text of any length"
        if target.quantization and target.quantization.rounds_activations and not self.evaluator.dataset.calibration:
            return "it needs 8 or more real inputs from --inputs"
        rewritten = any(one.for_target(target) != one for one in (*backend.savers(), *backend.converters()))
        if not self.wants_speed and target.dtype in HALVES and target.dtype != self.model.dtype:
            return "" if rewritten or backend.needs_typed_graph else "its file is the float32 one"
        return ""

    def quantizers(self, backend: Backend) -> Sequence[Quantizer]:
        """int4 rarely passes, so it is for generation, which waits for its weights, and for those who ask."""
        wants_int4 = self.model.generation or "int4" in self.filters.dtypes
        return [one for one in backend.quantizers() if one.dtype == "int8" or wants_int4]

    def tuners(self, backend: Backend) -> Sequence[Tuner]:
        may_gain = self.model.behaviour.has_attention or self.can_fix_size(Target(backend.name, "cpu", "float32"))
        if not self.wants_speed or self.model.generation or self.machine:  # none knows a cache, and each must be timed
            return []
        quick = [one for one in backend.tuners() if not one.is_slow] if may_gain else []
        return quick + ([] if self.model.is_small else [one for one in backend.tuners() if one.is_slow])

    def _failing_cell(self, target: Target) -> str:
        """A graph keeps single ops wide where it must. An eager model has one dtype, unless its own code casts."""
        eager = self.model.spec.format == MODULE and target.backend == self.evaluator.own_target.backend
        ops = self.ops if eager else [op for op in HEAVY_OPS if op in self.ops]
        failed = [outcome for outcome in self.outcomes(target, ops) if outcome.status in FAILURES]
        if failed and (
            not eager
            or self.model.generation
            or self.evaluator.hazards.scan(self.model, target, self.evaluator.dataset.samples[:1])
        ):
            return f"{failed[0].cell.id} is {failed[0].status}"
        return ""

    def rule_out_by_cells(self, plan: Plan) -> str:
        target = plan.target
        if self.machine:
            return self._unsuited_there(plan)
        if target.dtype == self.model.dtype:  # a repair may mend what fails there
            return ""
        if reason := self._failing_cell(target):
            return reason
        if self.needs_gain and not plan.runs_as and (slower := ranking.hopeless_slowdown(self.session, target)):
            return f"no gain: {target.cell(HEAVY_OPS[0]).id} and others run {slower:.0f}x slower"
        return ""

    def _sort_key(self, plan: Plan) -> tuple[int, ...]:
        """Those that keep the precision come first: the others are made from them, and must beat them."""
        target, reference = plan.target, self.evaluator.own_target
        is_slow, scheme = bool(plan.tuner and plan.tuner.is_slow), [None, *Quantization].index(target.quantization)
        generation, has_builder = self.model.generation, bool(BACKENDS[target.backend].decoder_builder())
        if generation and generation.is_llama_like and has_builder and target.dtype not in HALVES:
            return -1, target.dtype != reference.dtype, scheme  # it may spare the others their long exports
        return is_slow, target != reference, target.dtype != reference.dtype, scheme

    def in_order(self) -> list[Plan]:
        backends = [one for one in BACKENDS.values() if self.filters.admit(one.name)]
        suited = [
            one for one in backends if self.reaches(one) and (not self.machine or self.machine.has_cells(one.runtime))
        ]
        names = [one.name for one in backends if one in suited or one.name in self.filters.backends]
        return sorted((plan for name in names for plan in self.plans(name)), key=self._sort_key)


def plan(problem: Problem) -> tuple[Planner, list[Plan]]:
    planner = _Planner(problem.evaluator, problem.filters, problem.goal.aim == "speed", problem.goal.machine)
    model = problem.evaluator.model
    if not (plans := planner.in_order()):
        limits = f"{planner.machine.name} with these filters" if planner.machine else "these filters"
        raise UsageError(f"no path fits {model.name}, which is in {model.dtype}, and {limits}.")
    return planner, plans


def dry_run(planner: Planner, plans: Sequence[Plan]) -> ModelResult:
    paths = [
        one.path()._replace(reason=one.reason or "would be built", measured={"planned": not one.reason})
        for one in plans
    ]
    wanted = sum(not one.reason for one in plans)
    verdict = f"has {count(wanted, 'path')} worth building, of {len(plans)}"
    return ModelResult(verdict, paths, cells=list(planner.cells.values()), planned=wanted > 0)
