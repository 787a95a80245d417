"""For a generative model: each path that is right in one forward pass must also be right as it generates."""

from collections.abc import Sequence
from typing import NamedTuple

from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.generated import tokens_per_second
from doctor.evaluation.planning import Plan
from doctor.models.generation import NEW_TOKENS, as_generative, load_prompts, may_generate
from doctor.models.inputs import Inputs
from doctor.models.model import Model
from doctor.report import Path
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


def int8_quantizer(backend: Backend, model: Model) -> Quantizer | None:
    """A model that generates gets only its weights rounded, as in ``optimize``."""
    if not may_generate(model):
        return backend.int8_quantizer()
    return next((one for one in backend.quantizers() if one.quantization is Quantization.WEIGHTS), None)


def _can_generate(one: Plan | Evaluation) -> bool:
    """A float16 graph that was only simulated cannot, and nor can fixed sizes."""
    is_right = isinstance(one, Evaluation) and one.is_right and not one.simulated
    return is_right and not BACKENDS[one.target.backend].prefers_fixed_axes


def _row(evaluator: Evaluator, evaluation: Evaluation) -> Path:
    path = evaluation.checked_path(evaluator.session, {})
    if not (evaluation.is_right and evaluation.timing):
        return path
    rate = tokens_per_second(evaluator.dataset, evaluation.timing)
    return path._replace(reason=", ".join(filter(None, (f"{rate:.0f} tokens a second", path.reason))))


def check(one_pass: Evaluator, inputs: Inputs, found: Sequence[Plan | Evaluation], rows: Sequence[Path]) -> Checked:
    """``found`` and ``rows`` are of one forward pass, which alone can name the nodes behind a failure."""
    session, criteria = one_pass.session, one_pass.criteria
    if one_pass.is_by_another_tool or not any(map(_can_generate, found)):
        return Checked(found, rows)
    model = as_generative(session, one_pass.model, inputs, criteria.is_scored)
    if not model.generation:
        notes = [f"Generation was not tried: {model.why_one_pass}."] if model.why_one_pass else []
        return Checked(found, rows, notes)
    try:
        dataset = load_prompts(session, model, inputs, _PROMPTS)
    except UsageError as error:
        return Checked(found, rows, [f"Generation was not tried: {error}"])
    evaluator = Evaluator.of(session, model, dataset, criteria, turns=1)
    search, found, rows = RouteSearch(evaluator), list(found), [row._replace(milliseconds=None) for row in rows]
    for position, one in enumerate(found):
        if isinstance(one, Evaluation) and _can_generate(one):
            quantizer = int8_quantizer(BACKENDS[one.target.backend], model) if one.target.quantization else None
            evaluation = search.run(Plan(one.target, quantizer, one.runs_as))
            evaluation.warnings += one.warnings
            found[position], rows[position] = evaluation, _row(evaluator, evaluation)
    prompts = count(dataset.count(dataset.samples), "input")
    notes = [
        f"The paths that run here then generated up to {NEW_TOKENS} tokens for {prompts}. Their times are of that."
    ]
    if why := model.generation.why_no_cache:
        notes.append(f"Only torch has a cache for it, so the others slow down as a text grows: {gist(why)}.")
    return Checked(found, rows, notes)
