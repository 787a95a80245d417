"""Hold a model that another tool made against its original, which may name and type its inputs otherwise."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from doctor.evaluation.criteria import Criteria
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.reference import Reference, observed
from doctor.models.dataset import MOST_INPUTS, Dataset, load_dataset
from doctor.models.generation import load_prompts
from doctor.models.inputs import Inputs
from doctor.models.model import Model
from doctor.models.readers import Amount
from doctor.wording import gist, listed
from matrix.errors import UsageError
from matrix.session import Session
from probes.api.faults import Fault
from probes.api.models import MODULE, TensorSpec
from probes.api.trials import Sample
from probes.onnx_graph.types import NUMPY
from probes.runtime import npz


def _paired(names: Sequence[str], originals: Sequence[str]) -> dict[str, str]:
    """Each name with the original's: the same one if it has that, and the others in their order."""
    spare = (name for name in originals if name not in names)
    return {name: name if name in originals else next(spare, "") for name in names}


def _within(spec: TensorSpec, other: TensorSpec, is_guessed: bool) -> TensorSpec:
    """With only the sizes that both take. A module's axes are guesses, so there the other's count."""
    if spec.dims is None or other.dims is None:
        return spec._replace(dims=spec.dims or other.dims)
    pairs = list(zip(spec.dims, other.dims, strict=False))
    if len(spec.dims) != len(other.dims) or any(
        type(a) is type(b) is int and a != b and not is_guessed for a, b in pairs
    ):
        raise UsageError(f"'{other.name}' is {other.describe()}, and the original takes {spec.describe()}.")
    return spec._replace(dims=tuple(b if is_guessed or isinstance(a, str) else a for a, b in pairs))


def _fitted_original(original: Model, taken: Mapping[str, TensorSpec]) -> Model:
    is_guessed = original.spec.format == MODULE
    inputs = tuple(_within(one, taken[one.name], is_guessed) if one.name in taken else one for one in original.inputs)
    example = npz.load(original.example) if original.example else {}
    fits = all(spec.fits(example[spec.name].shape) for spec in inputs if spec.name in example)
    return replace(original, inputs=inputs, example=original.example if fits else "")


def _translated(dataset: Dataset, taken: Mapping[str, TensorSpec]) -> Dataset:
    """The same calls and the same expected outputs, with the inputs as the other model takes them."""

    def translate(samples: Sequence[Sample]) -> list[Sample]:
        found = []
        for sample in samples:
            given = {name: values for name, values in npz.load(sample.inputs).items() if name in taken}
            with np.errstate(over="ignore"):
                call = {
                    taken[name].name: values.astype(taken[name].dtype) if taken[name].dtype in NUMPY else values
                    for name, values in given.items()
                }
            found.append(sample._replace(inputs=dataset.new_sample(call).inputs))
        return found

    kinds = ("samples", "edge_cases", "stress_cases")
    samples, edge_cases, stress_cases = (translate(getattr(dataset, kind)) for kind in kinds)
    return replace(dataset, samples=samples, edge_cases=edge_cases, stress_cases=stress_cases)


def _recorded(reference: Reference) -> Reference:
    if not reference.method or not reference.dataset.has_outputs():
        error = reference.run and reference.run.error
        why = gist(error.message, 300) if error else "nothing here runs it"
        raise UsageError(f"cannot compare with {reference.model.name}: {why}")
    return reference


def generating_against(
    session: Session, model: Model, original: Model, inputs: Inputs, criteria: Criteria
) -> Evaluator:
    """For a result that generates, and an original with its ``generation``."""
    if (taken := {spec.name for spec in model.inputs}) != {spec.name for spec in original.inputs}:
        raise UsageError(f"{model.name} takes {listed(sorted(taken))}, so it was not made from {original.name}.")
    reference = _recorded(Reference(session, original, load_prompts(session, original, inputs)))
    return Evaluator(session, model, reference.dataset, replace(criteria, may_be_lossy=True), reference)


def evaluator_against(session: Session, model: Model, original: Model, inputs: Inputs, criteria: Criteria) -> Evaluator:
    """``inputs`` are those of the original."""
    needed = [spec for spec in model.inputs if not spec.optional]
    names = _paired([spec.name for spec in needed], [spec.name for spec in original.inputs])
    if extra := [name for name, partner in names.items() if not partner]:
        raise UsageError(f"{model.name} takes '{extra[0]}', and {original.name} has no input for it.")
    taken = {names[spec.name]: spec for spec in needed}
    original = _fitted_original(original, taken)
    dataset = load_dataset(
        session,
        original,
        inputs,
        Amount(max(16, criteria.inputs_needed), most_labelled=MOST_INPUTS),
        criteria.is_scored,
    )
    original = observed(session, original, dataset)
    reference = _recorded(Reference(session, original, dataset.with_stress_cases(original)))
    outputs = _paired(model.outputs, original.outputs or list(npz.load(dataset.samples[0].expected)))
    model = replace(model, outputs=tuple(partner or name for name, partner in outputs.items()))
    criteria = replace(criteria, may_be_lossy=True)
    evaluator = Evaluator(session, model, _translated(reference.dataset, taken), criteria, reference)
    if dropped := [f"'{spec.name}'" for spec in original.inputs if spec.name not in taken and not spec.optional]:
        evaluator.caveats.append(Fault("dropped-input", f"{model.name} does not take {', '.join(dropped)}."))
    return evaluator
