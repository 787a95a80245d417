"""``doctor optimize --backend coreml``: convert in the narrowest dtype that is right, and choose its palettes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from doctor.evaluation import explaining
from doctor.evaluation.criteria import DEFAULT
from doctor.evaluation.evaluation import Candidate, Evaluation, path_for
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.results import ModelResult
from doctor.models.dataset import sizes_in
from doctor.report import Severity
from doctor.strategies import axes
from doctor.strategies.goal import Problem
from doctor.strategies.palettes import deployment
from doctor.strategies.palettes.palettizer import Palettizer
from doctor.wording import gist, listed, some
from matrix.errors import UsageError
from probes.api.models import MODULE, Target
from probes.api.outcome import Status
from probes.backends.coreml import BACKEND as COREML
from probes.backends.coreml import targets
from probes.backends.coreml.recipes import Convert, axis_limits


def _targets(problem: Problem) -> list[Target]:
    """float32 is the second try."""
    if (model := problem.evaluator.model).spec.format != MODULE:
        raise UsageError(f"Core ML converts from torch, and {model.name} is not a torch or Hugging Face model.")
    every = [Target(COREML.name, "cpu", dtype) for dtype in ("float16", "float32")]
    if not (admitted := [target for target in every if problem.filters.admit(*target[:3])]):
        raise UsageError("a Core ML package is in float16 or float32. For smaller weights, use --bits.")
    return admitted


def _why(failed: Evaluation) -> str:
    first = failed.faults[0] if failed.faults else None
    if first and first.where:
        return failed.path().reason
    return gist(f"{first.place}: {first.detail}".removeprefix(": ") if first else failed.remark, 160)


def _axis_notes(whole: Evaluator, narrowed: Evaluator, tries: Sequence[Evaluation]) -> Iterator[str]:
    if limits := axis_limits(narrowed.model.inputs, narrowed.dataset.examples()):
        yield f"Dynamic axes: {', '.join(f'{name} (1 to {limit})' for name, limit in limits.items())}."
    sizes = sizes_in(whole.dataset.samples[0], whole.model.inputs)
    if fixed := [f"{name} at {size}" for name, size in sizes.items() if name not in limits]:
        yield f"The package fixes {listed(fixed)}. With more axes dynamic: {_why(tries[-2])}"
    if (left := len(narrowed.dataset.samples)) < (before := len(whole.dataset.samples)):
        yield f"Only {left} of the {before} calls to verify on have that size, and the others were left out."


def _in_dtype(problem: Problem, target: Target, oldest_os: int) -> ModelResult:
    """The conversion is held to the usual gate, since a stricter one is no reason to give up axes."""
    evaluator, criteria = problem.evaluator, problem.evaluator.criteria
    problem.say(f"converting to {target.dtype}")
    usual = replace(criteria, gate=min(criteria.gate, DEFAULT))
    tries = axes.with_most_axes(evaluator, Candidate(target, (Convert(oldest_os=oldest_os),)), usual)
    converted = tries[-1]
    if converted.is_right and converted.model:
        narrowed = evaluator.narrowed(converted.model.inputs)
        result = Palettizer(problem._replace(evaluator=narrowed), converted, oldest_os).run()
        notes = [*result.notes, *_axis_notes(evaluator, narrowed, tries)]
        findings = [*result.findings, *explaining.findings(evaluator, [(converted, result.paths[0])])]
        return result._replace(findings=findings, notes=notes, changes=converted.model.changes)
    places = some(fault.place for fault in converted.faults if fault.place)
    path = path_for(target, converted.status, f"stopped by {places}" if places else _why(converted))
    findings = explaining.findings(evaluator, [(converted, path)])
    verdict = (
        f"is wrong on Core ML in {target.dtype}" if converted.status is Status.WRONG else "does not convert for Core ML"
    )
    return ModelResult(f"{verdict}: {path.reason}", [path], None, findings)


def dry_run(problem: Problem) -> ModelResult:
    goal, target = problem.goal, _targets(problem)[0]
    reason = f"would be built for {targets.title(deployment.choose(problem.evaluator.session, goal))}"
    if goal.needs_palettes:
        reason += ", with a palette for each layer"
    path = path_for(target, Status.SKIPPED, reason)._replace(measured={"planned": True})
    return ModelResult("has 1 path worth building, of 1", [path], planned=True)


def optimize(problem: Problem) -> ModelResult:
    first, *wider = _targets(problem)
    oldest_os = deployment.choose(problem.evaluator.session, problem.goal)
    result = _in_dtype(problem, first, oldest_os)
    if result.chosen or not wider or result.paths[0].status is not Status.WRONG:
        return result
    if problem.goal.bits and not any(finding.id == "float16-overflow" for finding in result.findings):
        return result  # then the palettes are what loses accuracy, and float32 would not bring it back
    second = _in_dtype(problem, wider[0], oldest_os)
    told = {finding.id for finding in second.findings}
    why_wider = [one._replace(severity=Severity.WARNING) for one in result.findings if one.id not in told]
    return second._replace(paths=[*second.paths, *result.paths], findings=[*second.findings, *why_wider])
