"""Judge a model for a machine that is not here: run what can be run on this CPU, and hold its ops against the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from doctor.diagnosis import faults as folding
from doctor.diagnosis import predictions
from doctor.diagnosis.predictions import OpPrediction
from doctor.evaluation import culprits, explaining, float16
from doctor.evaluation.evaluation import Candidate, Evaluation, path_for
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.networks import NetworksBuilder
from doctor.evaluation.planning import Plan, on_its_runtime
from doctor.models.graphs.model import OnnxModel
from doctor.models.graphs.op_uses import op_uses
from doctor.models.model import Model
from doctor.report import Finding, Path, Severity
from doctor.strategies.routes import RouteSearch
from doctor.wording import count, gist
from matrix import atlas
from matrix.selection import HEAVY_OPS
from matrix.target_machine import TargetMachine
from probes.api.errors import BackendError
from probes.api.faults import Fault
from probes.api.models import MODULE, ONNX, Quantization, Target
from probes.api.op_uses import DTYPE_OP, MOVE, OpUse, OpUses
from probes.api.outcome import FAILURES, Outcome, Status
from probes.backends import BACKENDS
from probes.backends.coreml import BACKEND as COREML
from probes.backends.torch import BACKEND as TORCH
from probes.dtypes import HALVES
from probes.runtime.sweep.jobs import Versions

#: These are faults of this machine's runtime, and the other one's cells decide in their place.
_OF_THIS_RUNTIME = ("no-kernel", "crash", "other-provider-op", "version-too-new", "op-too-new", "optimizer-bug")


def on_this_cpu(plan: Plan) -> Plan:
    return plan._replace(target=plan.target._replace(device="cpu"), runs_as=None)


@dataclass(eq=False)
class Prediction:
    """How a target would fare there. ``here`` is what running it on this CPU showed, less what holds only here."""

    machine: TargetMachine
    target: Target
    here: Evaluation
    ops: Sequence[OpPrediction] = ()
    #: What blocks it beside its ops: the runtime's version, or where its tensors are.
    faults: list[Fault] = field(default_factory=list)

    @property
    def status(self) -> Status:
        if failed := predictions.outcomes(predictions.failing(self.ops)):
            return failed[0].status
        return Status.UNSUPPORTED if self.faults else Status.UNVERIFIED if self.here.is_right else self.here.status

    @property
    def is_blocked(self) -> bool:
        return self.status is not Status.UNVERIFIED

    @property
    def runs_as(self) -> str | None:
        return predictions.emulated_dtype(self.ops, self.target.kernel_dtype)

    @property
    def unknown(self) -> list[str]:
        return predictions.titles(predictions.unknown(self.ops))

    @property
    def cells(self) -> list[Outcome]:
        return predictions.outcomes(self.ops)

    def _reason(self) -> str:
        if failed := predictions.failing(self.ops):
            return f"would fail on {predictions.summary(failed)}"
        if self.is_blocked:
            return folding.summarize(self.faults) if self.faults else self.here.path().reason
        told = ["nothing known blocks it", self.runs_as and f"would run in {self.runs_as}"]
        told.append(f"{count(len(self.unknown), 'op')} unknown" if self.unknown else "")
        return "; ".join(filter(None, told))

    def path(self) -> Path:
        here = self.here.path()
        return path_for(self.target, self.status, self._reason())._replace(
            runs_as=self.runs_as,
            snr_db=here.snr_db,
            metrics=here.metrics,
            basis=self.machine.basis,
            measured={"unknown": self.unknown},
        )


class Predictor:
    def __init__(self, search: RouteSearch, machine: TargetMachine, casts_model: bool = True) -> None:
        """Without ``casts_model``, no dtype was asked for, so the model's own float64 must get to the device too."""
        self._casts_model = casts_model
        self._search, self._evaluator, self._machine = search, search.evaluator, machine
        self._ran_here: dict[Target, Evaluation] = {}

    def _exported(self, target: Target) -> Evaluation:
        """For a runtime that is not installed here: the first graph that a route gives."""
        evaluation = Evaluation(Candidate(target), model=self._evaluator.model)
        for route in (route for route in self._search.routes_to(target) if route and route[-1].gives == ONNX):
            try:
                return Evaluation(
                    Candidate(target, route), model=self._evaluator.builder.build(Candidate(target, route))
                )
            except BackendError as error:
                if error.status is not Status.SKIPPED:
                    evaluation.fail(error.status, error.faults)
        return evaluation

    def _run_here(self, plan: Plan) -> Evaluation:
        target = plan.target
        if target not in self._ran_here:
            runtime = BACKENDS[target.backend].runtime
            if problem := self._evaluator.session.backend(runtime).why_unavailable("cpu"):
                evaluation = self._exported(target)
                self._note_unchecked(target, gist(problem, 100))
            else:
                evaluation = explaining.explain(self._evaluator, self._search.run(plan))
            self._ran_here[target] = evaluation
        return self._ran_here[target]

    def _note_unchecked(self, target: Target, why: str) -> None:
        path = f"{BACKENDS[target.backend].title} in {target.dtype}"
        detail = f"The results of {path} were not compared here: {why.rstrip('.')}."
        self._evaluator.caveats.append(Fault("not-examined", detail))

    def _graphs(self, model: Model | None) -> list[OnnxModel]:
        """The latest ONNX form of the model, or of each of its networks."""
        builder, parts = self._evaluator.builder, [model] if model else []
        if model and model.parent and isinstance(builder, NetworksBuilder):
            parts = list(builder.networks_in(model).values())
        latest = (next((one.graph for one in part.lineage if one.graph), None) for part in parts)
        return [graph for graph in latest if graph]

    def _graph_uses(self, graph: OnnxModel, target: Target) -> list[OpUse]:
        narrowed: Sequence[str] = ()
        if target.compute_dtype in HALVES and graph.dtype == "float32":
            narrowed = float16.halvable(graph)
        return list(op_uses(graph, self._machine.catalog, set(narrowed), target.compute_dtype))

    def _take_placement(self, prediction: Prediction, found: OpUses) -> None:
        """A model that names the device in its code fails on this CPU, and runs with the stand-in."""
        here, placed = prediction.here, found.of_placement
        prediction.faults += placed
        here.warnings += [fault for fault in found.faults if fault.kind == "not-examined"]
        if not found.stopped_by and any(fault.kind in ("run-failure", "model-fails") for fault in here.faults):
            self._note_unchecked(here.target, "it does not run without its device")
            others = [
                fault
                for fault in found.faults
                if fault.kind not in ("not-examined", "no-kernel") and fault not in placed
            ]
            here.fail(Status.WRONG if others else Status.UNVERIFIED, others)

    def _torch_uses(self, prediction: Prediction, runtime: Target) -> list[OpUse]:
        """A converter takes the model in its own dtype, and narrows it itself."""
        evaluator, is_eager = self._evaluator, runtime.backend == TORCH.name
        target = runtime if is_eager else evaluator.own_target
        calls = [sample.inputs for sample in evaluator.dataset.few()]
        try:
            executor = evaluator.session.executor(TORCH.name, "Running", evaluator.model.isolation)
            found = executor.run(TORCH.op_uses, evaluator.model.spec, target, calls)
        except BackendError as error:
            return [OpUse(f"every op (they were not recorded: {gist(error.message, 100)})", "", runtime.dtype)]
        if target.device != "cpu":
            self._take_placement(prediction, found)
        if not is_eager:
            return [
                use._replace(dtype=runtime.compute_dtype) if use.dtype == target.dtype else use for use in found.uses
            ]
        moved = () if self._casts_model else found.came_in_float64
        return [*(OpUse(MOVE, DTYPE_OP, "float64", name) for name in moved), *found.uses]

    def _too_new(self, graph: OnnxModel, target: Target) -> list[Fault]:
        limits = atlas.shipped().facts_of(target.backend, self._machine.backend(target.backend).version)
        if "opset" not in limits:
            return []
        opsets = {"": limits["opset"]} if "" in graph.opsets else {}
        return list(culprits.version_faults(graph, Versions(limits["ir"], opsets), target))

    def _uses(self, prediction: Prediction, runtime: Target) -> list[OpUse]:
        model, here = self._evaluator.model, prediction.here
        takes_graphs = ONNX in BACKENDS[runtime.backend].opens
        base = self._search.bases.get(Target(runtime.backend, "cpu", model.dtype))
        if graphs := self._graphs(here.model or (base and base.model) or model) if takes_graphs else []:
            prediction.faults += [fault for graph in graphs for fault in self._too_new(graph, runtime)]
            uses = [use for graph in graphs for use in self._graph_uses(graph, runtime)]
        elif model.spec.format != MODULE:
            uses = [OpUse(f"every layer of an {model.spec.format} model", "", runtime.dtype)]
        elif runtime.backend == TORCH.name or here.is_right or here.model:
            uses = self._torch_uses(prediction, runtime)
        else:
            return []
        if runtime.quantization is Quantization.STATIC:
            uses += [OpUse(op, op, "int8") for op in HEAVY_OPS if any(use.op == op for use in uses)]
        return uses

    def _without_local_faults(self, here: Evaluation, ops: Sequence[OpPrediction], device: str) -> Evaluation:
        """A node that fails on this CPU still counts for another CPU that has no cell for it."""
        unknown_places = {one.use.place for one in predictions.unknown(ops)} if device == "cpu" else set()
        carried = [one for one in here.faults if one.kind not in _OF_THIS_RUNTIME or one.label in unknown_places - {""}]
        if here.status in FAILURES and here.faults and not carried:
            self._note_unchecked(here.target, folding.summarize(here.faults))
            return replace(here, status=Status.UNVERIFIED, faults=(), remark="")
        return replace(here, faults=carried)

    def _after_the_control(self, ops: list[OpPrediction], here: Evaluation) -> list[OpPrediction]:
        """A cell that fails here too, where the model is right, does not stand for the model's use of that op."""
        failed = predictions.outcomes(predictions.failing(ops)) if here.works(native=False) else []
        controls = self._evaluator.session.outcomes([one.cell._replace(device="cpu") for one in failed])
        unfit = [one for one, control in zip(failed, controls, strict=True) if control.status in FAILURES]
        return [one._replace(outcome=None) if one.outcome in unfit else one for one in ops]

    def of(self, target: Target, here: Evaluation) -> Prediction:
        """``here`` is the same target's evaluation on this CPU."""
        runtime = on_its_runtime(target)
        prediction = Prediction(self._machine, target, replace(here, warnings=list(here.warnings)))
        ops = predictions.look_up(self._machine, runtime, self._uses(prediction, runtime))
        if target.backend == COREML.name and here.model:  # its converter has had the last word on these
            ops = [one for one in ops if one.outcome is None or one.outcome.stage != "convert"]
            ops = [one for one in ops if one.outcome is not None or not self._machine.is_built_in]
        ops = self._after_the_control(ops, here)
        prediction.ops, prediction.here = ops, self._without_local_faults(prediction.here, ops, target.device)
        if prediction.runs_as == "float16" != target.dtype and here.model and here.is_right:
            prediction.faults += self._evaluator.hazards.of(here.model, here.target._replace(dtype="float16"))
        if here.runs_as and not (prediction.runs_as or BACKENDS[target.backend].needs_typed_graph):
            self._note_unchecked(target, f"this CPU computes it in {here.runs_as}")
            prediction.here.fidelity = None
        return prediction

    def run(self, plan: Plan) -> Prediction:
        return self.of(plan.target, self._run_here(on_this_cpu(plan)))


def findings(evaluator: Evaluator, found: Sequence[Prediction], severity: Severity, repair: str = "") -> list[Finding]:
    """The other machine's packages are not this interpreter's, so no command upgrades them."""
    if not found:
        return []
    of_there = [(fault, one.path()) for one in found for fault in one.faults]
    by_target = [(on_its_runtime(one.target), one.ops) for one in found]
    return [
        *folding.fold(of_there, severity),
        *predictions.findings(found[0].machine, by_target, severity),
        *explaining.findings(evaluator, [(one.here, one.path()) for one in found], severity, repair),
    ]
