"""Find the cause and the place of a failed evaluation, and put its faults into words."""

from collections.abc import Sequence

from doctor.diagnosis.faults import fold
from doctor.evaluation import culprits, divergence
from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.scales import rounded_scales
from doctor.models.dataset import Origin
from doctor.report import Finding, Path, Severity
from doctor.wording import title_of
from probes.api.backend import EVERY_PASS
from probes.api.faults import Fault
from probes.api.models import MODULE
from probes.api.outcome import FAILURES, Status
from probes.backends import BACKENDS


def without_bad_pass(evaluator: Evaluator, evaluation: Evaluation) -> Evaluation | None:
    """A failed one again, with the fewest of the runtime's graph passes off that make it right, if that does."""
    model, candidate, passes = evaluation.model, evaluation.candidate, BACKENDS[evaluation.target.backend].passes
    if evaluation.status not in FAILURES or evaluation.status is Status.TIMEOUT or not (model and passes):
        return None
    if evaluation.simulated or candidate.target.quantization or not (evaluation.error or evaluation.miss):
        return None

    def attempt(disabled: Sequence[str]) -> Evaluation:
        trying = Evaluation(candidate._replace(disabled_passes=tuple(disabled)), size=evaluation.size)
        trying.fixed_axes = evaluation.fixed_axes
        return evaluator.narrowed(candidate.inputs).tried(trying, model, evaluator.criteria)

    if not ((cured := attempt([EVERY_PASS])).is_right and cured.fidelity):
        return None
    while len(passes) > 1:
        half = len(passes) // 2
        passes = passes[:half] if attempt(passes[:half]).is_right else passes[half:]
    cured = alone if (alone := attempt(passes)).is_right else cured
    symptom = evaluation.error.message if evaluation.error else evaluation.remark
    cured.warnings.append(
        Fault("optimizer-bug", symptom, op=cured.candidate.disabled_passes[0], target=title_of(cured.target))
    )
    return cured


def _located(evaluator: Evaluator, evaluation: Evaluation, fault: Fault) -> Fault:
    """With the place at which the results first differ."""
    assert evaluation.model and evaluation.miss
    found = divergence.locate(evaluator.reference, evaluation.model, evaluation.target, evaluation.miss)
    if found is None:
        return fault
    is_module = evaluator.reference.model.spec.format == MODULE
    placed = fault._replace(module=found.place) if is_module else fault._replace(label=found.place)
    return placed._replace(op=found.op, where=found.where, detail=f"the results first differ here. {fault.detail}")


def explain(evaluator: Evaluator, evaluation: Evaluation) -> Evaluation:
    """Find the cause and the place of a failure, and what is suspect in a run with none. That takes a while."""
    model, run, target = evaluation.model, evaluation.run, evaluation.target
    if (narrowed := evaluator.narrowed(evaluation.candidate.inputs)) is not evaluator:
        return explain(narrowed, evaluation)
    if model is None or run is None or evaluation.explained or any(fault.where for fault in evaluation.faults):
        return evaluation
    evaluation.explained = True
    if cured := without_bad_pass(evaluator, evaluation):
        evaluation.faults = [fault for fault in cured.warnings if fault.kind == "optimizer-bug"]
    elif evaluation.status in FAILURES and run.error and model.graph:
        runtime = target._replace(backend=run.config.runtime)
        found = culprits.diagnose(evaluator.sweeps, model, runtime, run, evaluator.dataset.few())
        evaluation.faults = [*found.faults, *(evaluator.hazards.of(model, target) if model.dtype == "float32" else ())]
    elif evaluation.status in FAILURES and run.failed and model.spec.format == MODULE and not model.generation:
        evaluation.faults = evaluator.hazards.scan(model, target, run.failed[:2]) or evaluation.faults
    elif evaluation.miss and not (evaluation.simulated or model.generation):
        evaluation.faults = [_located(evaluator, evaluation, fault) for fault in evaluation.faults]
    if model.graph and not run.error:
        is_explained = run.trial.all_finite or any(one.kind == "float16-overflow" for one in evaluation.faults)
        evaluation.warnings += [
            *rounded_scales(model.graph),
            *(() if is_explained else evaluator.hazards.not_finite(model)),
        ]
    return evaluation


def _of_the_file(fault: Fault) -> Fault:
    return fault._replace(kind="differs-from-original", target="") if fault.kind == "inaccurate" else fault


def findings(
    evaluator: Evaluator, met: Sequence[tuple[Evaluation, Path]], severity: Severity = Severity.ERROR, repair: str = ""
) -> list[Finding]:
    """Faults and warnings in words. ``met`` has each evaluation with its row, and ``repair`` is a command."""
    synthetic = evaluator.dataset.origin is Origin.SYNTHETIC
    faults = [(fault, path) for one, path in met for fault in one.faults]
    if evaluator.is_by_another_tool and not any(one.is_right for one, _ in met):  # then no runtime is to blame
        faults = [(_of_the_file(fault), path) for fault, path in faults]
    warnings: list[tuple[Fault, Path | None]] = [(fault, path) for one, path in met for fault in one.warnings]
    if severity is not Severity.ERROR:  # another path was proven, and this one's row says that it was not
        faults = [(fault, path) for fault, path in faults if fault.kind != "nothing-compared"]
    told = {(fault.kind, fault.where) for fault, _ in faults if fault.where or not fault.target}
    own = [fault for fault in evaluator.reference.faults if fault.kind != "frozen-value"]
    warnings += [(fault, None) for fault in (*own, *evaluator.caveats) if (fault.kind, fault.where) not in told]
    found = fold(faults, severity, evaluator.session.environment, synthetic, repair)
    if evaluator.model.dtype == "float16":  # only its float32 form can be converted safely
        found = [one._replace(command="") if one.id == "float16-overflow" else one for one in found]
    return found + fold(warnings, Severity.WARNING, None, synthetic, repair)
