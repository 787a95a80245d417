"""Which targets are worth trying for a model. The cells predict, and running decides."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import filterfalse
from typing import NamedTuple

from doctor.evaluation.building import routes
from doctor.evaluation.evaluation import path_for
from doctor.evaluation.evaluator import Evaluator
from doctor.models.graphs import walk
from doctor.models.model import reader
from doctor.report import Path
from doctor.wording import gist
from matrix.cell_source import CellSource
from matrix.environment import BackendInfo
from matrix.selection import HEAVY_OPS, Filters
from matrix.target_machine import TargetMachine
from probes.api.backend import Backend
from probes.api.models import MODULE, Target
from probes.api.outcome import Cell, Outcome, Status, mostly_emulated
from probes.api.recipes import Quantizer, Tuner
from probes.backends import BACKENDS
from probes.dtypes import HALVES


class Plan(NamedTuple):
    """A target to try, unless a ``reason`` rules it out."""

    target: Target
    quantizer: Quantizer | None = None
    #: The dtype that the cells say will stand in for the target's.
    runs_as: str | None = None
    reason: str = ""
    status: Status = Status.SKIPPED
    tuner: Tuner | None = None

    def path(self) -> Path:
        return path_for(self.target, self.status, self.reason)


def on_its_runtime(target: Target) -> Target:
    """A quantizer's result is run by another backend."""
    return target._replace(backend=BACKENDS[target.backend].runtime)


class Planner:
    """A command adds its own rules in ``rule_out``, ``rule_out_by_cells``, ``quantizers`` and ``tuners``."""

    def __init__(
        self, evaluator: Evaluator, filters: Filters, wants_speed: bool = True, machine: TargetMachine | None = None
    ) -> None:
        self.machine = machine
        #: Has the devices and the cells of the machine that the model is to run on.
        self.source: CellSource = machine or evaluator.session
        self.evaluator, self.session, self.model, self.filters = evaluator, evaluator.session, evaluator.model, filters
        self.wants_speed = wants_speed
        #: A lower precision that gains no speed is left out, unless it was asked for.
        self.needs_gain = wants_speed and not filters.dtypes
        self.cells: dict[Cell, Outcome] = {}

    def rule_out(self, target: Target) -> str:
        """Before the backend is even imported."""
        return ""

    def rule_out_by_cells(self, plan: Plan) -> str:
        return ""

    def quantizers(self, backend: Backend) -> Sequence[Quantizer]:
        return backend.quantizers()

    def tuners(self, backend: Backend) -> Sequence[Tuner]:
        return ()

    @cached_property
    def ops(self) -> list[str]:
        """The probed ops that the model uses. A kind of node stands for the smallest op that ends in it."""
        catalog, model, used = self.session.catalog, self.model, []
        if model.graph:
            kinds = {f"{walk.domain_of(node)}.{node.op_type}".lstrip(".") for node in model.graph.nodes.values()}
            by_kind: dict[str, str] = {}
            for op in sorted(
                filterfalse(catalog.source, catalog.ops),
                key=lambda op: (len(catalog.ops[op]["nodes"]), op not in catalog.core),
            ):
                if (nodes := catalog.ops[op]["nodes"]) and set(nodes) <= kinds:
                    by_kind.setdefault(nodes[0], op)
            return [op for op in catalog.ops if op in by_kind.values()]
        if model.spec.format == MODULE:
            backend, call = BACKENDS[self.evaluator.own_target.backend], self.evaluator.dataset.samples[0].inputs
            with reader(self.session, f"{model.name} fails", model.spec) as executor:
                used = executor.run(backend.ops_used, model.spec, call)
        return [op for op in catalog.ops if op in used] or list(catalog.essential)

    @property
    def heavy_ops(self) -> list[str]:
        """With none, all its ops stand in, and one that every backend has: a repair may replace the others."""
        return [op for op in HEAVY_OPS if op in self.ops] or [*self.ops, HEAVY_OPS[0]]

    def outcomes(self, target: Target, ops: Sequence[str]) -> list[Outcome]:
        """Runs these cells, and keeps them for the report."""
        found = self.source.outcomes([cell for cell in map(target.cell, ops) if self.session.catalog.has(cell)])
        self.cells.update({outcome.cell: outcome for outcome in found})
        return found

    def can_fix_size(self, target: Target) -> bool:
        """It is the original's, which is timed as it is, and could be compiled for the one size of its calls."""
        has_one_size = self.model.is_dynamic and bool(self.evaluator.trials.usual_shapes)
        return has_one_size and target == self.evaluator.own_target and self.model.spec.format != MODULE

    def reaches(self, backend: Backend) -> bool:
        return any(True for _ in routes(self.model.spec.format, backend))

    def _variants(self, backend: Backend) -> list[Plan]:
        """On the CPU. Only a float32 model is converted: any other runs as it is."""
        if self.model.dtype != "float32":
            runs = self.model.dtype in backend.dtypes and not backend.only_quantized
            return [Plan(Target(backend.name, "cpu", self.model.dtype))] if runs else []
        floats = [Plan(Target(backend.name, "cpu", dtype)) for dtype in backend.precisions]
        if self.machine and "float64" in self.filters.dtypes and self.model.spec.format == MODULE in backend.opens:
            floats.append(Plan(Target(backend.name, "cpu", "float64")))
        floats += [
            Plan(Target(backend.name, "cpu", "float32", tuning=one.variant), tuner=one) for one in self.tuners(backend)
        ]
        return floats + [
            Plan(Target(backend.name, "cpu", one.dtype, one.quantization), one) for one in self.quantizers(backend)
        ]

    def _unsuited(self, backend: Backend, target: Target) -> str:
        if not self.reaches(backend):
            return f"it does not take {self.model.spec.format} models"
        if target.dtype == "bfloat16" and self.model.dtype != "bfloat16" and backend.needs_typed_graph:
            return "there is no converter to bfloat16"
        return self.rule_out(target)

    def _runs_it(self, backend: str) -> BackendInfo:
        """Another machine needs only the runtime, since the quantizing is done here."""
        return self.source.backend(BACKENDS[backend].runtime if self.machine else backend)

    def _by_cells(self, plan: Plan) -> Plan:
        target = plan.target
        problem = self._runs_it(target.backend).why_unavailable(target.device)
        if plan.quantizer:
            problem = problem or self.session.backend(plan.quantizer.tool).why_unavailable("cpu")
        if problem:
            return plan._replace(status=Status.UNAVAILABLE, reason=gist(problem, 100))
        runtime = BACKENDS[target.backend].runtime
        if self.machine and not self.machine.has_cells(runtime, target.device, target.compute_dtype):
            return plan._replace(reason=f"unknown: {self.machine.name} has no cells for it")
        emulated = []
        if target.dtype in HALVES and target.dtype != self.model.dtype:
            heavy = self.outcomes(target, self.heavy_ops)
            emulated = mostly_emulated(heavy)
            plan = plan._replace(runs_as=emulated[0].runs_as) if emulated else plan
        if reason := self.rule_out_by_cells(plan):
            return plan._replace(reason=reason)
        if plan.runs_as and self.needs_gain:
            return plan._replace(reason=f"no gain: {emulated[0].cell.id} runs as {plan.runs_as}")
        return plan

    def _plans(self, backend: Backend) -> Iterator[Plan]:
        for plan in self._variants(backend):
            if not Filters(dtypes=self.filters.dtypes).admit("", "", plan.target.dtype):
                continue
            reason = self._unsuited(backend, plan.target)
            listed = (
                [] if reason and not self.machine else [device.name for device in self._runs_it(backend.name).devices]
            )
            for device in self.filters.devices_of(backend.name, listed or ["cpu"]):
                if not (plan.quantizer and plan.quantizer.devices) or device in plan.quantizer.devices:
                    placed = plan._replace(target=plan.target._replace(device=device), reason=reason)
                    yield placed if reason else self._by_cells(placed)

    def plans(self, backend: str) -> list[Plan]:
        return list(self._plans(BACKENDS[backend]))
