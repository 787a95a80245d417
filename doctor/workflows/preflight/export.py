"""Try a live model on a backend as ``doctor check`` would. Only the export runs in this process."""

from doctor.evaluation import explaining
from doctor.evaluation.criteria import Criteria
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.planning import Plan
from doctor.models.dataset import load_dataset, shapes_of
from doctor.models.inputs import Inputs
from doctor.models.model import open_model
from doctor.report import Finding, Path, Severity
from doctor.strategies import predicting
from doctor.strategies.routes import RouteSearch
from matrix.session import Session
from matrix.target_machine import TargetMachine
from probes.api.models import LiveModel, Target
from probes.backends import BACKENDS


def try_export(
    session: Session, name: str, spec: LiveModel, target: Target, machine: TargetMachine | None = None
) -> tuple[Path, list[Finding]]:
    model, plan = open_model(session, name, spec), Plan(target)
    if target.dtype == "int8":
        quantizer = BACKENDS[target.backend].int8_quantizer()
        assert quantizer
        plan = Plan(target._replace(quantization=quantizer.quantization), quantizer)
    evaluator = Evaluator.of(session, model, load_dataset(session, model, Inputs()), Criteria())
    if machine:
        prediction = predicting.Predictor(RouteSearch(evaluator, machine.oldest_os), machine).run(plan)
        return prediction.path()._replace(variant=""), predicting.findings(evaluator, [prediction], Severity.ERROR)
    evaluation = explaining.explain(evaluator, RouteSearch(evaluator).run(plan))
    path = evaluation.checked_path(session, shapes_of(evaluator.dataset.samples[0]))._replace(variant="")
    return path, explaining.findings(evaluator, [(evaluation, path)])
