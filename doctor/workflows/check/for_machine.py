"""Which paths a model could take on a machine that is not here."""

from collections.abc import Sequence

from doctor.evaluation.planning import Plan, Planner
from doctor.evaluation.results import ModelResult
from doctor.report import Severity
from doctor.strategies import predicting
from doctor.strategies.predicting import Prediction, Predictor
from doctor.strategies.routes import RouteSearch
from matrix.target_machine import TargetMachine
from probes.api.models import MODULE
from probes.backends import BACKENDS
from probes.backends.torch import BACKEND as TORCH


def _backends(planner: Planner, machine: TargetMachine) -> list[str]:
    """Asked about a named GPU, a torch model stands for itself. An export would hide where its tensors are."""
    filters, is_module = planner.filters, planner.model.spec.format == MODULE
    if is_module and machine.is_built_in and machine.accelerator(TORCH.name) != "cpu" and not filters.backends:
        return [TORCH.name]
    runnable = [name for name, backend in BACKENDS.items() if machine.has_cells(backend.runtime)]
    return [name for name in BACKENDS if filters.admit(name) and name in (*runnable, *filters.backends)]


def _best(found: Sequence[Prediction], own_dtype: str, native: bool) -> Prediction | None:
    """With no timings: on an accelerator, as the model is, and with the least that is unknown."""
    usable = [one for one in found if not (one.is_blocked or (native and one.runs_as))]
    return min(
        usable,
        key=lambda one: (one.target.device == "cpu", one.target.dtype != own_dtype, len(one.unknown)),
        default=None,
    )


def check(planner: Planner, machine: TargetMachine, component: str, repair: str) -> ModelResult:
    evaluator, backends = planner.evaluator, _backends(planner, machine)
    predictor = Predictor(RouteSearch(evaluator, machine.oldest_os), machine, bool(planner.filters.dtypes))
    plans = [plan for backend in backends for plan in planner.plans(backend)]
    rows: list[Plan | Prediction] = [plan if plan.reason else predictor.run(plan) for plan in plans]
    found = [one for one in rows if isinstance(one, Prediction)]
    best = _best(found, evaluator.model.dtype, evaluator.criteria.native)
    paths = [one.path()._replace(component=component, variant="", basis=machine.basis) for one in rows]
    findings = predicting.findings(evaluator, found, Severity.WARNING if best else Severity.ERROR, repair)
    notes = [evaluator.dataset.describe(), *evaluator.scorecard.notes()]
    if others := [name for name in machine.backends if name not in backends and not planner.filters.backends]:
        notes.append(f"For its export, add --backend {others[0]}.")
    chosen = next((path for one, path in zip(rows, paths, strict=True) if one is best), None)
    cells = [cell for one in found for cell in one.cells]
    return ModelResult("", paths, chosen, findings, cells, notes).about(evaluator.reference.model)
