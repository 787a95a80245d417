"""For a generative model: each path that is right in one forward pass must also be right as it generates."""

from collections.abc import Sequence
from typing import NamedTuple

from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.generated import judged_as_one_pass, tokens_per_second
from doctor.evaluation.planning import Plan
from doctor.models.generation import NEW_TOKENS, as_generative, load_prompts, may_generate
from doctor.models.inputs import Inputs
from doctor.models.model import Model
from doctor.report import Finding, Path
from doctor.strategies.routes import RouteSearch
from doctor.wording import count, gist
from matrix.errors import UsageError
from probes.api.backend import Backend
from probes.api.models import Quantization
from probes.api.recipes import Quantizer
from probes.backends import BACKENDS

_PROMPTS = 8


class Checked(NamedTuple):
    """Each path and its row."""

    found: Sequence[Plan | Evaluation]
    rows: Sequence[Path]
    notes: Sequence[str] = ()
    findings: Sequence[Finding] = ()


def quantizer_for(backend: Backend, model: Model, dtype: str) -> Quantizer | None:
    """A model that generates gets only its weights rounded, as in ``optimize``, if the backend can do that."""
    of_weights = (one for one in backend.quantizers() if (one.quantization, one.dtype) == (Quantization.WEIGHTS, dtype))
    usual = backend.int8_quantizer() if dtype == "int8" else None
    return next(of_weights, usual) if may_generate(model) or dtype == "int4" else usual


def _can_generate(one: Plan | Evaluation) -> bool:
    """A float16 graph that was only simulated cannot, and nor can fixed sizes or rounded activations."""
    is_right = isinstance(one, Evaluation) and one.is_right and not one.simulated
    rounds_activations = one.target.quantization and one.target.quantization.rounds_activations
    return is_right and not (rounds_activations or BACKENDS[one.target.backend].prefers_fixed_axes)


def _in_one_pass(found: Sequence[Plan | Evaluation], rows: Sequence[Path], why: str) -> Checked:
    """With a warning if there is a reason, and a path that passed."""
    has_tick = any(isinstance(one, Evaluation) and one.is_right for one in found)
    return Checked(found, rows, findings=[judged_as_one_pass(why)] if why and has_tick else [])


def _row(evaluator: Evaluator, evaluation: Evaluation) -> Path:
    path = evaluation.checked_path(evaluator.session, {})
    if not (evaluation.is_right and evaluation.timing):
        return path
    rate = tokens_per_second(evaluator.dataset, evaluation.timing)
    return path._replace(reason=", ".join(filter(None, (f"{rate:.0f} tokens a second", path.reason))))


def check(one_pass: Evaluator, inputs: Inputs, found: Sequence[Plan | Evaluation], rows: Sequence[Path]) -> Checked:
    """``found`` and ``rows`` are of one forward pass, which alone can name the nodes behind a failure."""
    session, criteria = one_pass.session, one_pass.criteria
    if one_pass.is_by_another_tool or not may_generate(one_pass.model):
        return Checked(found, rows)
    if not any(map(_can_generate, found)):
        return _in_one_pass(found, rows, "none of these paths can generate here")
    model = as_generative(session, one_pass.model, inputs, criteria.is_scored)
    if not model.generation:
        return _in_one_pass(found, rows, model.why_one_pass)
    try:
        dataset = load_prompts(session, model, inputs, _PROMPTS)
    except UsageError as error:
        return _in_one_pass(found, rows, str(error).rstrip("."))
    evaluator = Evaluator.of(session, model, dataset, criteria, turns=1)
    search, found, rows = RouteSearch(evaluator), list(found), [row._replace(milliseconds=None) for row in rows]
    for position, one in enumerate(found):
        if isinstance(one, Evaluation) and _can_generate(one):
            quantizer = quantizer_for(BACKENDS[one.target.backend], model, one.target.dtype)
            evaluation = search.run(Plan(one.target, quantizer if one.target.quantization else None, one.runs_as))
            evaluation.warnings += one.warnings
            found[position], rows[position] = evaluation, _row(evaluator, evaluation)
        elif isinstance(one, Evaluation) and one.is_right:
            reason = ", ".join(filter(None, ("in one forward pass", rows[position].reason)))
            rows[position] = rows[position]._replace(reason=reason)
    prompts = count(dataset.count(dataset.samples), "input")
    notes = [
        f"The paths that run here then generated up to {NEW_TOKENS} tokens for {prompts}. Their times are of that."
    ]
    if why := model.generation.why_no_cache:
        notes.append(f"Only torch has a cache for it, so the others slow down as a text grows: {gist(why)}.")
    return Checked(found, rows, notes)
