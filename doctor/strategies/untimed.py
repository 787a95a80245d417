"""Optimize for a machine that is not here. Nothing can be timed there, so the paths are taken in a fixed order."""

import math
from collections.abc import Sequence

from doctor.evaluation import ranking
from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.planning import Plan, Planner
from doctor.evaluation.results import ModelResult
from doctor.report import Path, Severity
from doctor.strategies import predicting
from doctor.strategies.goal import Problem
from doctor.strategies.precision import PrecisionSearch
from doctor.strategies.predicting import Prediction, Predictor, on_this_cpu
from doctor.wording import size
from matrix.target_machine import TargetMachine
from probes.api.models import Quantization, Target
from probes.api.outcome import Status
from probes.api.trials import PERFECT
from probes.backends import BACKENDS
from probes.backends.torch import BACKEND as TORCH
from probes.dtypes import HALVES

#: Weights alone save memory, and seldom time, so they come after float32.
_SCHEMES = (Quantization.STATIC, Quantization.DYNAMIC, None, Quantization.WEIGHTS)
_TIMES = ("speedup", "spread", "load_ms", "median_ms", "p95_ms", "peak_bytes")


def _likely_speed(plan: Plan) -> tuple[int, ...]:
    """Sorts the likely fastest first: an accelerator, the narrowest products, and a graph before eager mode."""
    target = plan.target
    is_narrow = target.dtype in HALVES and not plan.runs_as
    return target.device == "cpu", _SCHEMES.index(target.quantization), not is_narrow, target.backend == TORCH.name


class _Search(PrecisionSearch):
    """``found`` stays empty, so this CPU's timings rule nothing out."""

    most_float_share = 0.5
    device_there = "cpu"

    def _by_decoder_builder(self, target: Target) -> Evaluation | None:
        return super()._by_decoder_builder(target) if self.device_there == "cpu" else None


def _predicted(search: _Search, predictor: Predictor, plan: Plan) -> Prediction:
    """What fails on this CPU cannot be verified, whatever it would do there."""
    search.device_there = plan.target.device
    here = search.run(on_this_cpu(plan))
    prediction = predictor.of(plan.target._replace(is_fitted=here.target.is_fitted), here)
    if not here.is_right:
        prediction.here = here
    elif here.runs_as and here.runs_as != prediction.runs_as and not BACKENDS[plan.target.backend].needs_typed_graph:
        remark = f"it cannot be verified here, where it runs in {here.runs_as}"
        prediction.here.fail(Status.SKIPPED, remark=remark)
    return prediction


def _path(prediction: Prediction, remark: str = "") -> Path:
    path, here = prediction.path(), prediction.here.measured_path()
    measured = {**(here.measured or {}), **dict.fromkeys(_TIMES), **(path.measured or {})}
    steps = "" if prediction.is_blocked else ", ".join(prediction.here.steps())
    return path._replace(reason="; ".join(filter(None, (remark, path.reason, steps))), measured=measured)


def _published(problem: Problem, prediction: Prediction) -> bool:
    """It is proven from its folder on this CPU, and then gets the settings of the other machine's device."""
    here, output = prediction.here, problem.output
    problem.say(f"loading {here.path().id} from its folder in a fresh process")
    here.timing = None
    if not output.publish(here, problem.evaluator.criteria):
        return False
    assert here.run and here.model
    here.serving, candidate, target = None, here.candidate, here.target._replace(device=prediction.target.device)
    trials = problem.evaluator.narrowed(candidate.inputs).trials
    config = trials.config(here.model, target, False, candidate.disabled_passes, prediction.machine)
    here.run = here.run._replace(config=config)
    output.describe(here, _path(prediction))
    return True


def _verdict(winner: Prediction, path: Path) -> str:
    fidelity = "with the same results on these inputs" if path.snr_db == PERFECT else f"at {path.snr_db} dB"
    built = f"is built for {winner.machine.name}, with {ranking.describe(path)}"
    return f"{built}: {size(winner.here.size)}, verified here {fidelity}"


def optimize(problem: Problem, planner: Planner, plans: Sequence[Plan], machine: TargetMachine) -> ModelResult:
    """For speed the first that passes wins, and for size the smallest."""
    search, evaluator = _Search(problem, planner), problem.evaluator
    predictor, found, winner = Predictor(search, machine), list[Prediction](), None
    wanted = sorted((plan for plan in plans if not plan.reason), key=_likely_speed)
    while (
        wanted
        and not winner
        and not (search.by_size and problem.budget.is_spent and found and not found[-1].is_blocked)
    ):
        found.append(last := _predicted(search, predictor, wanted.pop(0)))
        winner = last if not (search.by_size or last.is_blocked) and _published(problem, last) else None
    if search.by_size:
        by_size = sorted(found, key=lambda one: one.here.size or math.inf)
        winner = next((one for one in by_size if not one.is_blocked and _published(problem, one)), None)
    lost = [_path(one, "" if one.is_blocked else "no smaller") for one in found if one is not winner]
    why_not = "the budget was spent" if search.by_size else "a path that is likely faster there passed"
    lost += [
        one.path()._replace(reason=one.reason or why_not) for one in (*wanted, *(one for one in plans if one.reason))
    ]
    if winner is None:
        findings = predicting.findings(evaluator, found, Severity.ERROR)
        return ModelResult(f"has no path that passes and would work {machine.where}", lost, None, findings)
    path, (notes, few_inputs) = _path(winner), problem.output.coverage(winner.here)
    findings = [*predicting.findings(evaluator, [winner], Severity.ERROR), *evaluator.metric_warnings(winner.here)]
    notes.append("No speed is claimed. There, `doctor check` on the folder proves it and times it.")
    assert winner.here.model
    result = ModelResult(_verdict(winner, path), [path, *lost], path, findings + few_inputs, winner.cells, notes)
    return result._replace(
        changes=winner.here.model.changes, scores=winner.here.scores, usage=problem.output.usage(winner.here)
    )
