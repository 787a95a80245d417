"""Check a folder that ``optimize`` wrote, perhaps on another machine: is it whole, and does it run and stay right?"""

import os
from dataclasses import replace

from doctor.diagnosis import faults
from doctor.evaluation import explaining, generated, manifest, ranking, stored_samples
from doctor.evaluation.against import evaluator_against, generating_against
from doctor.evaluation.criteria import DEFAULT, Criteria
from doctor.evaluation.drift import ModelRuns
from doctor.evaluation.evaluation import Candidate, path_for
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.manifest import StoredModel
from doctor.evaluation.reference import Reference
from doctor.evaluation.results import ModelResult
from doctor.models.dataset import Dataset, Origin, load_dataset
from doctor.models.generation import as_generative, with_a_short_generation
from doctor.models.inputs import Inputs
from doctor.models.model import Model, open_original
from doctor.models.spec import ensure_trusted
from doctor.report import Finding, Severity
from doctor.wording import count, gist, listed, typed
from doctor.workflows.check.model import CheckRequest
from matrix.errors import UsageError
from matrix.session import Session
from probes.api.outcome import Status
from probes.backends import BACKENDS


def _without_original(
    session: Session, model: Model, stored: StoredModel, inputs: Inputs, criteria: Criteria
) -> tuple[Evaluator, list[str]]:
    """On its own samples if it has any, and on the user's or made-up ones, for which there is no original."""
    own = stored_samples.read(model.name)
    notes: list[str] = []
    dataset = Dataset(session.workspace(), Origin.EXAMPLE, "stored calls")
    is_asked = bool(inputs.name or inputs.shapes)
    if is_asked or not own or not BACKENDS[stored.config.runtime].platform:  # a replay is slow, and has fixed sizes
        dataset = load_dataset(session, model, inputs)
    if is_asked or not own:
        notes += dataset.notes
        notes.append(f"{dataset.describe()} Without the original, only their being finite was judged.")
    if stored.config.generation:
        dataset = with_a_short_generation(dataset, stored.config.generation)
        notes.append("It also generated a few tokens. --against holds it to the original's.")
    if own:
        notes.append(f"Compared with the original's outputs on {count(len(own), 'stored call')}.")
        notes += stored_samples.caveat(stored.samples_db)
    dataset = replace(dataset, samples=[*own, *(sample._replace(annotations="") for sample in dataset.samples)])
    criteria = replace(criteria, promised_db=stored.samples_db, promised_equal=stored.samples_equal)
    return Evaluator(session, model, dataset, criteria, Reference(session, model, dataset)), notes


def _run(session: Session, folder: str, stored: StoredModel, request: CheckRequest) -> ModelResult:
    model = Model(folder, stored.config.model, stored.inputs, stored.config.outputs, stored.target.dtype)
    model = replace(model, processing=stored.processing)
    criteria = replace(
        request.criteria,
        gate=DEFAULT._replace(snr_db=stored.gate_db or DEFAULT.snr_db),
        logits=stored.logits,
        native=False,
    )
    if (
        request.against
        and criteria.max_drop is None
        and stored.max_drop is not None
        and request.inputs.name
        and not stored.metric
    ):
        criteria = replace(criteria, max_drop=stored.max_drop, drop_replaces_gate=stored.gate_db is None)
    if criteria.is_scored and not request.against:
        raise UsageError("a metric is held against the original's. Name that with --against.")
    if request.against:
        original = open_original(session, *request.against)
        if stored.config.generation:
            original = as_generative(session, original, request.inputs, criteria.is_scored)
        against = generating_against if original.generation else evaluator_against
        evaluator = against(session, replace(model, limits=stored.limits), original, request.inputs, criteria)
        notes = [evaluator.dataset.describe(), *evaluator.scorecard.notes(), f"Compared with {original.name}."]
        if stored.config.generation and not original.generation:
            notes.append(f"It ran for one forward pass: {original.why_one_pass or 'the original does not generate'}.")
        if stored.max_drop is not None and criteria.max_drop is None:
            flags = f"--max-drop {stored.max_drop:g}" + (f" --metric {typed(stored.metric)}" if stored.metric else "")
            notes.append(f"It is held to dB here. To hold it to what it was made for, give --inputs and {flags}.")
    else:
        evaluator, notes = _without_original(session, model, stored, request.inputs, criteria)
    config = stored.config._replace(outputs=evaluator.model.outputs)
    evaluation = evaluator.verify(Candidate(stored.target), evaluator.model, config, evaluator.criteria)
    path = evaluation.path()
    if evaluation.status is Status.UNVERIFIED:
        weights = f"; its weights give {path.snr_db:.0f} dB" if evaluation.fidelity else ""
        path = path._replace(reason=f"cannot be run here{weights}")
        notes.append(f"Not measured: {BACKENDS[path.backend].title}'s own arithmetic and speed. It does not run here.")
    elif evaluation.is_right:
        path = path._replace(reason=f"{path.snr_db:.0f} dB" if evaluation.fidelity else path.reason or "loads and runs")
    if request.against:
        findings = explaining.findings(evaluator, [(evaluation, path)]) + evaluator.metric_warnings(evaluation)
        if evaluator.reference.model.generation and (differing := generated.other_settings(evaluator, stored)):
            path = path._replace(status=Status.WRONG, reason=f"it differs in {listed(differing)}")
            title, cause = "The result would write other text", f"It differs from the original in {listed(differing)}."
            findings.append(Finding("text-differs", Severity.ERROR, title, cause, "Run `doctor optimize` again."))
        return ModelResult("", [path], None, findings, notes=notes).with_scores(
            evaluation.scores, evaluator.dataset.unit
        )
    findings = faults.fold([(fault, path) for fault in evaluation.faults], Severity.ERROR)
    fix = "Copy the whole folder again, or run `doctor optimize` on this machine."
    findings = [one if one.id == "frozen-size" else one._replace(fix=fix) for one in findings]
    runs = ModelRuns(evaluator, {path.target_id: evaluation}, evaluation)
    return ModelResult("", [path], None, findings, notes=notes, runs=runs)


def _check(session: Session, folder: str, request: CheckRequest, component: str, trust: bool) -> ModelResult:
    stored = manifest.whole_model(folder)
    has_own_processor = stored.processing and stored.processing.encoding.get("trust") and request.inputs.name
    if has_own_processor or stored.config.settings.get("custom_ops"):
        ensure_trusted(folder, trust, "custom ops or a processor")
    if BACKENDS[stored.config.runtime].loads_pickles:
        ensure_trusted(folder, trust)
    if not request.filters.admit(*stored.target[:3]):
        result = ModelResult("", [path_for(stored.target, Status.SKIPPED, "the folder holds only that path")])
    elif problem := session.backend(stored.config.runtime).why_unavailable(stored.target.device):
        result = ModelResult("", [path_for(stored.target, Status.UNAVAILABLE, gist(problem, 100))])
    else:
        result = _run(session, folder, stored, request)
    # The folder's own backend counts as asked for, even if it cannot run here.
    path = result.paths[0]._replace(component=component, variant=stored.variant)
    paths, chosen = ranking.choose([path], [path.backend], request.criteria.native)
    return result._replace(paths=paths, chosen=chosen)


def check_folder(
    session: Session, folder: str, request: CheckRequest, component: str | None, trust: bool
) -> dict[str, ModelResult]:
    """By the component of a pipeline. Any other result is one part, with no name."""
    stored = manifest.read(folder)
    names = stored.components
    if stored.makes_pictures and not component:
        manifest.ensure_whole(folder, stored)
    if component and component not in names:
        hint = f" It has: {', '.join(names)}." if names else ""
        raise UsageError(f"{folder} has no component '{component}'.{hint}")
    parts = {name: os.path.join(folder, name) for name in names if component in (None, name)} or {"": folder}
    return {name: _check(session, place, request, name, trust) for name, place in parts.items()}
