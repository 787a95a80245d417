"""Give up dynamic axes, as few as possible, for a converter that gets them wrong."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from doctor.evaluation.criteria import Criteria
from doctor.evaluation.evaluation import Candidate, Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.models.dataset import shapes_of
from probes.api.models import BATCH, TensorSpec
from probes.api.outcome import Status
from probes.api.trials import Sample


def sizes_in(sample: Sample, inputs: tuple[TensorSpec, ...]) -> dict[str, int]:
    """Of each dynamic axis."""
    shapes = shapes_of(sample)
    return {name: shapes[spec.name][axis] for spec in inputs for axis, name in spec.dynamic_axes.items()}


def keeping(evaluator: Evaluator, names: Collection[str]) -> tuple[TensorSpec, ...]:
    """The model's inputs with only these axes dynamic. The others have the typical sample's sizes."""
    sizes = sizes_in(evaluator.dataset.samples[0], evaluator.model.inputs)
    fixed = {name: size for name, size in sizes.items() if name not in names}
    return tuple(spec.with_sizes(fixed) for spec in evaluator.model.inputs)


def varying(evaluator: Evaluator) -> set[str]:
    """The axes on which the samples differ."""
    typical, *others = (sizes_in(sample, evaluator.model.inputs) for sample in evaluator.dataset.everything)
    return {name for name, size in typical.items() if any(sizes[name] != size for sizes in others)}


def _choices(evaluator: Evaluator) -> Iterator[tuple[TensorSpec, ...]]:
    """All the axes, then those on which the samples differ and the batch, and so down to none."""
    needed = varying(evaluator)
    fewer = (keeping(evaluator, names) for names in ({*needed, BATCH}, needed, {BATCH}, set()))
    return iter(dict.fromkeys((evaluator.model.inputs, *fewer)))


def with_most_axes(evaluator: Evaluator, candidate: Candidate, criteria: Criteria) -> list[Evaluation]:
    """Each try in turn. The last is the result: the first that was measured and right, or else the best there is."""
    tries: list[Evaluation] = []
    for inputs in _choices(evaluator):
        narrowed = evaluator.narrowed(inputs)
        last = narrowed.evaluate(candidate, replace(criteria, same_at_every_size=narrowed.model.is_dynamic))
        tries.append(last)
        if last.is_right and last.fidelity:
            return tries
        lacks_op = any(fault.kind == "converter-lacks-op" for fault in last.faults)
        if lacks_op or last.status not in (Status.UNSUPPORTED, Status.WRONG, Status.UNVERIFIED):
            break
    unmeasured = next((number for number, one in enumerate(tries) if one.is_right), len(tries))
    return tries[: unmeasured + 1]
