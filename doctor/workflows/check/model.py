"""Which paths a model can take here, and which nodes block the others."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from doctor.diagnosis import faults
from doctor.evaluation import explaining, ranking
from doctor.evaluation.against import evaluator_against
from doctor.evaluation.criteria import Criteria
from doctor.evaluation.drift import ModelRuns
from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.planning import Plan, Planner
from doctor.evaluation.results import ModelResult
from doctor.models.dataset import load_dataset, shapes_of
from doctor.models.inputs import Inputs
from doctor.models.model import Model, UnreadableModel, components, open_model, open_original
from doctor.models.readers import Amount
from doctor.models.spec import blaming_the_model
from doctor.report import Path, Severity
from doctor.strategies.routes import RouteSearch
from doctor.wording import gist
from doctor.workflows.check import for_machine, generating
from matrix.selection import Filters
from matrix.session import Session
from matrix.target_machine import TargetMachine
from probes.api.backend import Backend, path_of
from probes.api.faults import Fault
from probes.api.models import ONNX, QUANTIZED, HubModel, ModelSpec, Target
from probes.api.outcome import Status
from probes.api.recipes import Quantizer
from probes.backends import BACKENDS, reference_backend

_ON_INT8 = "In int8, all layers were quantized and no input was held out. `doctor optimize` can do better on both."


class CheckRequest(NamedTuple):
    """All that the user said to ``check``."""

    name: str
    inputs: Inputs
    filters: Filters
    criteria: Criteria
    #: The command that would repair it, if it is an ONNX file.
    repair_command: str = ""
    #: The name and the spec of the model that it was made from, if it is to be held against that.
    against: tuple[str, ModelSpec] | None = None
    #: The machine that ``--for`` names.
    machine: TargetMachine | None = None


class _Planner(Planner):
    def quantizers(self, backend: Backend) -> Sequence[Quantizer]:
        dtypes = QUANTIZED if "int4" in self.filters.dtypes else ["int8"]
        return list(filter(None, (generating.quantizer_for(backend, self.model, dtype) for dtype in dtypes)))

    def rule_out(self, target: Target) -> str:
        only_int8 = not BACKENDS[target.backend].precisions and target.backend in self.filters.backends_asked()
        asked = self.filters.dtypes or only_int8
        return "it changes the weights; --dtype int8 tries it" if target.quantization and not asked else ""

    def with_cells(self, backend: str) -> list[Plan]:
        """Where the model becomes a graph, the report also has the cells of its ops."""
        plans, as_graph = self.plans(backend), ONNX in BACKENDS[backend].opens and self.reaches(BACKENDS[backend])
        for plan in plans:
            if as_graph and plan.status is not Status.UNAVAILABLE and plan.target.dtype not in QUANTIZED:
                self.outcomes(plan.target, self.ops)
        return plans


def _planner(evaluator: Evaluator, filters: Filters, machine: TargetMachine | None = None) -> _Planner:
    if evaluator.model.dtype != "float32":
        filters = filters._replace(dtypes=())
    elif evaluator.is_by_another_tool and not filters.dtypes:
        filters = filters._replace(dtypes=["float32"])
    return _Planner(evaluator, filters, machine=machine)


def try_paths(evaluator: Evaluator, filters: Filters) -> tuple[list[Plan | Evaluation], Planner]:
    """The cells run side by side. The models run one at a time, so that their timings are fair."""
    planner, search = _planner(evaluator, filters), RouteSearch(evaluator)
    _ = planner.ops  # once, and not by each thread
    plans = evaluator.session.for_each_backend([name for name in BACKENDS if filters.admit(name)], planner.with_cells)
    return [
        plan if plan.reason else explaining.explain(evaluator, search.run(plan)) for own in plans for plan in own
    ], planner


def _evaluator(session: Session, model: Model, inputs: Inputs, request: CheckRequest) -> Evaluator:
    if request.against:
        return evaluator_against(session, model, open_original(session, *request.against), inputs, request.criteria)
    several = sum(map(request.filters.admit, BACKENDS)) > 1 and not request.machine
    amount = Amount(max(Amount().most, request.criteria.inputs_needed))
    dataset = load_dataset(session, model, inputs, amount, request.criteria.is_scored)
    return Evaluator.of(session, model, dataset, request.criteria, turns=1 if several else 0)


def _check(evaluator: Evaluator, request: CheckRequest, component: str) -> ModelResult:
    model, dataset, original = evaluator.model, evaluator.dataset, evaluator.reference.model
    found, planner = try_paths(evaluator, request.filters)
    example = shapes_of(dataset.samples[0])
    rows = [one.path() if isinstance(one, Plan) else one.checked_path(evaluator.session, example) for one in found]
    checked = generating.check(evaluator, request.inputs, found, rows)
    rows = [row._replace(component=component, variant="") for row in checked.rows]
    paths, chosen = ranking.choose(rows, request.filters.backends_asked(), request.criteria.native)
    met = [(one, path) for one, path in zip(checked.found, paths, strict=True) if isinstance(one, Evaluation)]
    findings = explaining.findings(
        evaluator, met, Severity.WARNING if chosen else Severity.ERROR, request.repair_command
    )
    findings += checked.findings
    notes = [dataset.describe(), *evaluator.scorecard.notes(), *checked.notes]
    if model.dtype != "float32":
        notes.append(f"The model is in {model.dtype}, and was checked as it is.")
    if any(one.target.dtype == "int8" and one.target.quantization and one.fidelity for one, _ in met):
        notes.append(_ON_INT8)
    if original is not model:
        notes.append(f"Compared with {evaluator.reference.method.replace('the original', original.name)}.")
    if chosen and not chosen.code and chosen.status is not Status.UNVERIFIED:
        flags = f"--backend {chosen.backend} --device {chosen.device} --dtype {chosen.dtype}"
        notes.append(f"To get that result, run `doctor optimize` with {flags}.")
    cells = sorted(planner.cells.values(), key=lambda one: one.cell[:3])
    scored = [one for one, path in met if one.scores and (not chosen or path.id == chosen.id)]
    findings += evaluator.metric_warnings(scored[0]) if scored else []
    in_one_pass = {one.path().target_id: one for one in found if isinstance(one, Evaluation)}
    result = ModelResult("", paths, chosen, findings, cells, notes, runs=ModelRuns(evaluator, in_one_pass)).about(
        original
    )
    return result.with_scores(scored[0].scores, dataset.unit) if scored else result


def _open_and_check(session: Session, spec: ModelSpec, request: CheckRequest, component: str) -> ModelResult:
    try:
        with blaming_the_model():
            model = open_model(session, request.name, spec, every_axis=True)
    except UnreadableModel as error:
        backend = reference_backend(spec.format)
        has_weights = os.path.isfile(f"{os.path.splitext(path_of(spec))[0]}.bin")
        fault = Fault("model-fails" if has_weights else "missing-weights", gist(str(error), 400), target=backend.title)
        path = Path(backend.name, "cpu", "float32", Status.UNSUPPORTED)
        return ModelResult("", findings=faults.fold([(fault, path)], Severity.ERROR))
    inputs, names = request.inputs, [spec.name for spec in model.inputs]
    if component:  # in a pipeline the user's texts suit only the text encoders, and a shape only its own input
        shapes = [text for text in inputs.shapes if text.rpartition("=")[0] in names]
        inputs = inputs._replace(shapes=shapes) if "input_ids" in names else Inputs(None, shapes)
    evaluator = _evaluator(session, model, inputs, request)
    if request.machine:
        planner = _planner(evaluator, request.filters, request.machine)
        return for_machine.check(planner, request.machine, component, request.repair_command)
    return _check(evaluator, request, component)


def check_model(session: Session, spec: ModelSpec, request: CheckRequest) -> dict[str, ModelResult]:
    """By the component of a pipeline. Any other model is one part, with no name."""
    parts = {} if isinstance(spec, HubModel) and spec.component else components(session, request.name, spec)
    if not parts:
        return {"": _open_and_check(session, spec, request, "")}
    return {name: _open_and_check(session, part, request, name) for name, part in parts.items()}
