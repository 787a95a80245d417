"""From a request to its report and its folder, for one model or for each network of a pipeline."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, TextIO

from doctor.diagnosis import gates
from doctor.evaluation import generated, output
from doctor.evaluation.build_cache import BuildCache
from doctor.evaluation.criteria import Criteria
from doctor.evaluation.destination import Destination
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.pictures import Pictures
from doctor.evaluation.results import ModelResult, report_on
from doctor.evaluation.scores import opening
from doctor.models import recording
from doctor.models.dataset import MOST_INPUTS, TEXTS_IN_A_CALL, Dataset, load_dataset
from doctor.models.generation import as_generative, load_prompts
from doctor.models.inputs import Inputs
from doctor.models.model import Model, UnreadableModel, components, open_model
from doctor.models.readers import Amount
from doctor.models.spec import function_named, place_of
from doctor.privacy import scrubbed
from doctor.report import Path, Report
from doctor.reports.text import tell
from doctor.strategies import planning, selection, untimed
from doctor.strategies.goal import Budget, Goal, Problem
from doctor.strategies.palettes import conversion, deployment
from doctor.wording import gist, literal, typed
from doctor.workflows.optimize import original
from doctor.workflows.optimize.pipeline import PipelineOutcome, PipelineSearch, not_run
from matrix.errors import UsageError
from matrix.selection import Filters
from matrix.session import Session
from probes.api.models import HubModel, ModelSpec
from probes.api.outcome import FAILURES, Status
from probes.backends import BACKENDS
from probes.backends.coreml import BACKEND as COREML

Say = Callable[[str], None]
#: How often each candidate is timed before the final.
_TURNS = 3
_PICTURES = 3
_NOT_A_PIPELINE = PipelineOutcome()


class OptimizeRequest(NamedTuple):
    """All that the user said to ``optimize``, on the command line or in Python."""

    name: str
    spec: ModelSpec
    inputs: Inputs
    output: str
    goal: Goal
    criteria: Criteria
    filters: Filters
    required: Sequence[str] = ()

    @property
    def wants_palettes(self) -> bool:
        """Core ML by itself has a search of its own, which needs no Mac."""
        return set(self.filters.backends) == {COREML.name}


def _with_dataset(
    session: Session, request: OptimizeRequest, spec: ModelSpec, why_one_pass: str = ""
) -> tuple[Model, Dataset]:
    model = open_model(session, request.name, spec, every_axis=True)
    why_not = "Core ML's palettes are chosen for one pass" if request.wants_palettes else why_one_pass
    model = as_generative(session, model, request.inputs, request.criteria.is_scored, why_not)
    if model.generation:
        return model, load_prompts(session, model, request.inputs)
    amount = Amount(max(MOST_INPUTS, request.criteria.inputs_needed), TEXTS_IN_A_CALL)
    return model, load_dataset(session, model, request.inputs, amount, needs_processing=True)


def _parts(session: Session, request: OptimizeRequest, say: Say) -> dict[str, tuple[Model, Dataset]]:
    """A pipeline's networks by name. Any other model, or the one component that was asked for, has no name."""
    name, spec, inputs = request[:3]
    parts, has_prompts = components(session, name, spec), not inputs.name or inputs.are_rows
    if not (parts and isinstance(spec, HubModel)) or (spec.component and not (has_prompts and spec.component in parts)):
        return {"": _with_dataset(session, request, spec)}
    if request.goal.machine and not (spec.component or request.wants_palettes):
        raise UsageError(
            f"{name} is a pipeline, whose pictures can only be judged where it runs. Pick a part with --component."
        )
    if not has_prompts:
        raise UsageError(f"{name} is a pipeline: give a text file of prompts, or pick a part with --component.")
    wanted = [spec.component] if spec.component else list(parts)
    try:
        found = recording.record(session, name, spec, wanted, inputs, say)
    except UsageError:
        if inputs.name:
            raise
        found = {part: _with_dataset(session, request, parts[part]) for part in wanted}
    if not found:
        raise UsageError(f"the pipeline {name} does not use {wanted[0]}.")
    return {"": found[spec.component]} if spec.component else found


def _best_path(problem: Problem) -> ModelResult:
    (planner, plans), machine = planning.plan(problem), problem.goal.machine
    if not all(plan.reason for plan in plans) and (refusal := original.refusal(problem.evaluator)):
        return refusal
    if problem.goal.dry_run:
        return planning.dry_run(planner, plans)
    if all(plan.reason for plan in plans):
        verdict = f"has no path that can be built here{f' for {machine.name}' if machine else ''}"
        return ModelResult(verdict, [plan.path() for plan in plans])
    result = (
        untimed.optimize(problem, planner, plans, machine) if machine else selection.optimize(problem, planner, plans)
    )
    return result._replace(findings=[*result.findings, *original.frozen_sizes(problem.evaluator)])


def _with_palettes(problem: Problem) -> ModelResult:
    planned = conversion.dry_run(problem)
    return original.refusal(problem.evaluator) or (planned if problem.goal.dry_run else conversion.optimize(problem))


def _optimized(request: OptimizeRequest, problem: Problem) -> ModelResult:
    evaluator = problem.evaluator
    result = _with_palettes(problem) if request.wants_palettes else _best_path(problem)
    notes = [*result.notes[:1], *evaluator.scorecard.notes(), *result.notes[1:]]
    why = evaluator.model.why_one_pass
    findings = [*result.findings, *([generated.judged_as_one_pass(why)] if why and result.chosen else [])]
    result = result._replace(findings=findings, notes=notes).about(evaluator.model)
    return result.with_scores(result.scores, evaluator.dataset.unit)


def _together(
    request: OptimizeRequest, problems: dict[str, Problem], results: dict[str, ModelResult], draft: str, say: Say
) -> PipelineOutcome:
    """Nothing for any other model than a pipeline whose networks all have a result that runs here."""
    first = next(iter(problems.values())).evaluator
    all_run = all(one.chosen and one.chosen.status is not Status.UNVERIFIED for one in results.values())
    if "" in results or request.wants_palettes or not all_run:
        return _NOT_A_PIPELINE
    if first.dataset.unit != "prompt":
        return not_run("it does not run from a prompt alone")
    assert isinstance(request.spec, HubModel)
    prompts = list(dict.fromkeys(sample.group for sample in first.dataset.samples))[:_PICTURES]
    pictures = Pictures(first.session, request.spec, prompts, draft)
    return PipelineSearch(pictures, problems, results, partial(_optimized, request), say).run(draft)


def _why_no_route(result: ModelResult) -> str:
    """Nothing if a route worked in float32, so that only a lower precision missed."""
    failed = [path for path in result.paths if path.status in FAILURES and path.dtype == "float32"]
    has_route = result.chosen or any(path.metrics for path in result.paths if path.dtype != "float32")
    return "" if has_route or not failed else f"no route exports it with a cache ({failed[0].id}: {failed[0].reason})"


def _results(
    session: Session, request: OptimizeRequest, draft: str, say: Say
) -> tuple[dict[str, ModelResult], PipelineOutcome]:
    budget = Budget(request.goal.budget or math.inf, time.monotonic())
    parts, problems = _parts(session, request, say), {}
    warnings = {name: original.data_findings(*part) for name, part in parts.items()}
    results = {}

    def optimize_part(name: str, model: Model, dataset: Dataset) -> None:
        folder = os.path.join(draft, name) if name else draft
        os.makedirs(folder, exist_ok=True)
        evaluator = Evaluator.of(session, model, dataset.split(model), request.criteria, _TURNS, restore_scales=True)
        evaluator.build_cache = BuildCache(session)
        problems[name] = Problem(
            evaluator, request.goal, request.filters, folder, partial(_prefixed, say, name), budget
        )
        results[name] = _optimized(request, problems[name])

    for name, (model, dataset) in parts.items():
        optimize_part(name, model, dataset)
        if model.generation and (why := _why_no_route(results[name])):
            say("no route generates, so trying one forward pass")
            optimize_part(name, *_with_dataset(session, request, model.spec, why))
    whole = _together(request, problems, results, draft, say)
    return {name: one._replace(findings=[*one.findings, *warnings[name]]) for name, one in results.items()}, whole


def _prefixed(say: Say, component: str, line: str) -> None:
    say(f"{component}: {line}" if component else line)


def _loading(folder: str, needs: str, use: str) -> str:
    """Lines of Python. ``needs`` has the imports of ``use``."""
    imports, expression = literal(folder)
    return f"{imports if imports != needs else ''}{needs}import doctor\nmodel = doctor.load({expression})\n{use}"


def _located(result: ModelResult, component: str, folder: str) -> ModelResult:
    """Its paths with their component, and the winner with its folder and the code that loads it."""
    paths = [path._replace(component=component) for path in result.paths]
    if not result.chosen:
        return result._replace(paths=paths)
    if not folder:  # another component failed, so this one's result is gone
        return result._replace(paths=paths, chosen=None, notes=())
    artifact = os.path.join(folder, component) if component else folder
    code = _loading(artifact, *result.usage)
    if result.chosen.status is Status.UNVERIFIED and result.chosen.backend == COREML.name:
        code = f"doctor check {typed(artifact)}  # on a Mac"
    chosen: Path = paths[0]._replace(code=code, measured={**(paths[0].measured or {}), "artifact": artifact})
    return result._replace(paths=[chosen, *paths[1:]], chosen=chosen)


def _report(
    session: Session,
    request: OptimizeRequest,
    results: dict[str, ModelResult],
    written: bool,
    whole: PipelineOutcome = _NOT_A_PIPELINE,
) -> Report:
    folder, title = request.output if written else "", os.path.basename(request.name.rstrip("/\\"))
    told = {name: one for name, one in results.items() if written or not one.chosen}
    located = {name: _located(one, name, folder) for name, one in results.items()}
    report = report_on(session, "optimize", located)
    report.ok = written or all(one.planned for one in results.values())
    report.verdict = "\n".join(f"{name or title} {opening(one.scores)}{one.verdict}" for name, one in told.items())
    report.findings = [*report.findings, *whole.findings]
    if whole.pictures_differ:
        report.verdict = f"{title} makes other pictures than the original\n{report.verdict}".strip()
    if whole.figures and report.chosen:
        report.verdict = f"{title} {whole.verdict()}\n{report.verdict}"
        report.chosen = report.chosen._replace(code=_loading(folder, "", 'pictures = model.generate(["a red house"])'))
        report.details.update(pipeline=whole.figures, notes=[*whole.notes, *report.details["notes"]])
    repairs = [{"summary": what, "nodes": nodes} for one in told.values() for what, nodes in one.changes.items()]
    report.details["notes"].append(f"Wrote {folder}." if written else "Nothing was written.")
    report.details.update(model=request.name, output=folder or None, repairs=repairs)
    report.details.update(goal=request.goal.to_json(request.criteria), native=request.criteria.native)
    if machine := request.goal.machine:
        report.chosen = report.chosen and report.chosen._replace(basis=machine.basis)
        return report.about(machine)
    return report


def _absent(session: Session, request: OptimizeRequest) -> str:
    """A sentence on what was asked for and is not here, or nothing."""
    filters = request.filters
    if machine := request.goal.machine:
        return (
            gates.absent_there(filters, machine)
            or gates.required(machine, request.required, request.criteria.native)[1]
        )
    for name in BACKENDS if filters.devices else filters.backends_asked():
        if filters.admit(name) and (name in filters.backends or not BACKENDS[name].platform):
            session.backend(name)
    absent = gates.absent(filters._replace(backends=filters.backends_asked()), session.environment)
    return absent or gates.required(session, request.required, request.criteria.native)[1]


def run(session: Session, request: OptimizeRequest, progress: TextIO | None) -> Report:
    if (machine := request.goal.machine) and machine.oldest_os:
        if request.goal.oldest_os:
            raise UsageError(f"--for {machine.name} names the target already, so it takes no --target.")
        request = request._replace(goal=request.goal._replace(oldest_os=f"iOS{machine.oldest_os}"))
    goal, source = request.goal, request.inputs.source or ""
    if goal.bits or goal.oldest_os:
        if set(request.filters.backends) - {COREML.name}:
            flag = "--bits" if goal.bits else f"--for {machine.name}" if machine else "--target"
            raise UsageError(f"{flag} is for --backend {COREML.name} alone.")
        request = request._replace(filters=request.filters._replace(backends=[COREML.name]))
    if request.wants_palettes:
        if request.criteria.max_drop is not None:
            raise UsageError(
                "the search for Core ML's palettes goes by dB, so it takes --fidelity or --bits, not --max-drop."
            )
        if goal.budget:
            raise UsageError(
                "the search for Core ML's palettes gives one recipe on every machine, so it takes no --budget."
            )
        deployment.check(session, goal)
    function = function_named(source)
    read_from = [place_of(request.spec), os.path.expanduser(function[0] if function else source)]
    read_from += (request.criteria.metric or ())[:1]
    destination = Destination(request.output, read_from)
    with nullcontext(session.workspace()) if goal.dry_run else destination.drafting() as draft:
        destination.check()
        if absent := _absent(session, request):
            return _report(session, request, {"": ModelResult(f"cannot be optimized. {absent}")}, False)
        try:
            results, whole = _results(session, request, draft, partial(tell, progress))
        except UnreadableModel as error:
            results, whole = {"": ModelResult(f"cannot be optimized: {gist(str(error), 400)}")}, _NOT_A_PIPELINE
        if written := all(result.chosen for result in results.values()) and not whole.pictures_differ:
            if "" not in results:
                fields = {"source": scrubbed(request.name), "components": list(results), **whole.for_manifest()}
                output.write_manifest(draft, fields)
            destination.commit(draft)
    return _report(session, request, results, written, whole)
