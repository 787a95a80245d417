"""Give up dynamic axes, as few as possible, for a converter that gets them wrong."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from doctor.evaluation.criteria import Criteria
from doctor.evaluation.evaluation import Candidate, Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.models.dataset import sizes_in
from probes.api.models import BATCH, TensorSpec
from probes.api.outcome import Status

Inputs = tuple[TensorSpec, ...]


def _keeping(evaluator: Evaluator, names: Collection[str]) -> Inputs:
    """The model's inputs with only these axes dynamic. The others have the typical sample's sizes."""
    sizes = sizes_in(evaluator.dataset.samples[0], evaluator.model.inputs)
    fixed = {name: size for name, size in sizes.items() if name not in names}
    return tuple(spec.with_sizes(fixed) for spec in evaluator.model.inputs)


def _varying(evaluator: Evaluator) -> set[str]:
    """The axes on which the samples differ."""
    typical, *others = (sizes_in(sample, evaluator.model.inputs) for sample in evaluator.dataset.everything)
    return {name for name, size in typical.items() if any(sizes[name] != size for sizes in others)}


def fewer(evaluator: Evaluator) -> Iterator[Inputs]:
    """Ever fewer axes, but always those on which the samples differ: every sample must still be taken."""
    needed, every = _varying(evaluator), set(evaluator.model.axes)
    choices = (_keeping(evaluator, {*needed, *names}) for names in ({BATCH}, every - {BATCH}, set()))
    return (inputs for inputs in dict.fromkeys(choices) if inputs != evaluator.model.inputs)


def with_most_axes(evaluator: Evaluator, candidate: Candidate, criteria: Criteria) -> list[Evaluation]:
    """For a converter that prefers fixed axes, for which even samples are given up.

    Each try in turn. The last is the result: the first that was measured and right, or else the best there is.
    """
    needed, tries = _varying(evaluator), []
    choices = (_keeping(evaluator, names) for names in ({*needed, BATCH}, needed, {BATCH}, set()))
    for inputs in dict.fromkeys((evaluator.model.inputs, *choices)):
        is_dynamic = any(spec.dynamic_axes for spec in inputs)
        last = evaluator.evaluate(candidate._replace(inputs=inputs), replace(criteria, same_at_every_size=is_dynamic))
        tries.append(last)
        if last.is_right and last.fidelity:
            return tries
        is_inaccurate = last.miss is not None or last.status is Status.UNVERIFIED
        if not (last.may_need_fixed_axes or is_inaccurate or (last.run and last.status is Status.UNSUPPORTED)):
            break
    unmeasured = next((number for number, one in enumerate(tries) if one.is_right), len(tries))
    return tries[: unmeasured + 1]
