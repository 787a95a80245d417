"""The samples on which a model is tried: from --inputs, from its own example, or made up."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from hashlib import blake2b

import numpy as np

from doctor.models import edge_cases, stress, synthetic
from doctor.models.calls import Call, spread
from doctor.models.edge_cases import Feeds
from doctor.models.fitting import fitted
from doctor.models.inputs import Inputs
from doctor.models.model import Model
from doctor.models.readers import Amount, CallReader
from doctor.wording import count
from matrix.errors import UsageError
from matrix.session import Session
from probes.api.models import ScriptedModel, Target, TensorSpec, axis_sizes
from probes.api.tasks import Processing
from probes.api.trials import Corner, Sample
from probes.runtime import npz
from probes.runtime.standalone import is_corner
from probes.tasks.scoring import save_annotations

MOST_INPUTS, TEXTS_IN_A_CALL = 128, 4
_FEWEST_TO_SPLIT, _MOST_FOR_CALIBRATION, _SYNTHETIC_SAMPLES = 8, 32, 8
#: Running a graph node by node is slow, so a larger dataset than this gives only half as many samples for it.
_FEW = 16
_FEW_INPUTS = Amount()


class Origin(Enum):
    USER = auto()
    EXAMPLE = auto()
    SYNTHETIC = auto()


@dataclass(frozen=True)
class Dataset:
    """Samples, their splits, and the original's outputs. It alone decides where those lie on disk."""

    folder: str
    origin: Origin
    #: Where they came from, for the report.
    source: str
    #: What counts as one input: a call, a prompt, or a kind of item.
    unit: str = "call"
    #: The first is the typical one, which is timed and exported with.
    samples: Sequence[Sample] = ()
    #: Further samples, which a calibrated result is fitted to and not verified on.
    calibration: Sequence[Sample] = ()
    edge_cases: Sequence[Sample] = ()
    #: Calls that are made to break a conversion. They are never converted with, nor calibrated on.
    stress_cases: Sequence[Sample] = ()
    #: The shapes that the user pinned.
    pinned: Mapping[str, Sequence[int]] = field(default_factory=dict)
    #: A call of the size that the user serves, if they named one beside their inputs. It is among the edge cases.
    served: Sample | None = None
    #: For a generative model: the call to time, which asks for a fixed number of tokens after a typical prompt.
    timed_generation: Sample | None = None
    processing: Processing = field(default_factory=Processing)
    #: What was read, for the report.
    notes: Sequence[str] = ()

    def new_sample(self, call: Feeds, name: str = "") -> Sample:
        stem = os.path.join(self.folder, os.urandom(6).hex())
        npz.save(f"{stem}.inputs.npz", call)
        return Sample(f"{stem}.inputs.npz", f"{stem}.outputs.npz", name, group=stem)

    def annotated_sample(self, call: Call, model: Model) -> Sample:
        sample = self.new_sample(fitted(call.arrays, model.inputs, call.name), call.name)
        save_annotations(path := f"{sample.group}.json", call.annotations)
        return sample._replace(group=call.group or sample.group, annotations=path, items=len(call.annotations))

    def redirected(self, samples: Sequence[Sample]) -> list[Sample]:
        """The same inputs, with files of their own for outputs that are not the original's."""
        return [one._replace(expected=os.path.join(self.folder, f"{os.urandom(6).hex()}.npz")) for one in samples]

    @property
    def everything(self) -> list[Sample]:
        """The samples and the calibration samples, without the edge cases."""
        return [*self.samples, *self.calibration]

    @property
    def timed(self) -> Sample:
        return self.timed_generation or self.served or self.samples[0]

    def serving(self, model: Model, shapes: Mapping[str, Sequence[int]]) -> Dataset:
        """With its typical call repeated or cut to these shapes. An axis has one size in every input."""
        call, named = npz.load(self.samples[0].inputs), [spec for spec in model.inputs if spec.name in shapes]
        sizes = {dim: shapes[spec.name][axis] for spec in named for axis, dim in spec.dynamic_axes.items() if dim}
        wanted = {
            spec.name: shapes.get(spec.name)
            or [sizes.get(spec.dynamic_axes.get(axis, ""), size) for axis, size in enumerate(call[spec.name].shape)]
            for spec in model.inputs
            if spec.name in call
        }
        if synthetic.too_large(wanted, model.inputs):
            raise UsageError("--shape names a call of over 4 GB.")
        served = self.new_sample(
            {name: synthetic.tiled(call[name], shape) for name, shape in wanted.items()}, "--shape"
        )
        served = served._replace(resized=True)
        return replace(self, served=served, edge_cases=[*self.edge_cases, served])

    def held_out(self, target: Target) -> list[Sample]:
        """What a result for this target has not been fitted to."""
        return list(self.samples) if target.is_calibrated else self.everything

    def valid_edge_cases(self) -> list[Sample]:
        return [sample for sample in self.edge_cases if not sample.optional or os.path.exists(sample.expected)]

    def with_stress_cases(self, model: Model) -> Dataset:
        typical, found = npz.load(self.samples[0].inputs), []
        cases = list(stress.cases(typical, model, self.pinned))
        if model.example and self.origin is Origin.USER:
            example = npz.load(model.example)
            if all(spec.fits(example[spec.name].shape) for spec in model.inputs):
                cases.append(stress.Case(example, "on the model's own example"))
        for case in cases:
            sample = self.new_sample(case.call)._replace(
                stress=case.description,
                optional=True,
                resized=case.resized,
                extreme=case.extreme,
                expected_if_frozen=self.samples[0].expected if case.seeks_frozen_setting else "",
                corner=case.corner if case.corner and not self._has(case.corner) else None,
            )
            found.append(sample)
        return replace(self, stress_cases=found)

    def _has(self, corner: Corner) -> bool:
        """What the user gives is no corner for them."""
        calls = (npz.load(sample.inputs) for sample in self.everything)
        return any(is_corner(call[corner.input], corner.kind, corner.real) for call in calls if corner.input in call)

    def stress_for(self, model: Model, target: Target) -> list[Sample]:
        """A result that is quantized here is fitted to real inputs, and its float model has met these.

        Extreme values are for full precision. They bring ties, so a model that ranks its values
        takes only the cases that seek a frozen setting.
        """
        if target.quantization:
            return []
        if target.dtype not in ("float32", "float64") or (model.graph and model.graph.has_16_bit_values):
            return [sample for sample in self.stress_cases if not sample.extreme]
        if model.behaviour.ranks_values:
            return [sample for sample in self.stress_cases if not sample.extreme or sample.expected_if_frozen]
        return list(self.stress_cases)

    def has_outputs(self) -> bool:
        return all(os.path.exists(sample.expected) for sample in self.everything)

    def few(self) -> list[Sample]:
        """For work that is slow, with the edge cases."""
        samples = self.everything
        if len(samples) > _FEW:  # with the one on which an overflow is the likeliest
            loudest = max(samples, key=lambda sample: npz.largest_value(sample.inputs))
            samples = list(dict.fromkeys([*spread(samples, _FEW // 2), loudest]))
        return [*samples, *self.valid_edge_cases()]

    def examples(self) -> list[str]:
        """For a converter: the files of a few calls, the typical one first and the largest among them."""
        largest = max((sample.inputs for sample in self.everything), key=os.path.getsize)
        return list(dict.fromkeys([*(sample.inputs for sample in self.few()), largest]))

    def count(self, samples: Sequence[Sample]) -> int:
        """In its own unit."""
        if self.unit in ("call", "prompt"):
            return len({sample.group for sample in samples})
        return sum(sample.items for sample in samples)

    def describe(self) -> str:
        calls = count(len(self.everything), "call")
        what = f"{calls} from {self.source}" if self.origin is Origin.USER else self.source
        resized = next((f", and resized ({_shapes_in_words(one)})" for one in self.edge_cases if one.resized), "")
        taken = sum(os.path.exists(one.expected) for one in self.stress_cases)
        stressed = f" Then on {count(taken, 'stress case')}, with other sizes and values." if taken else ""
        return f"Tried on {what} ({_shapes_in_words(self.samples[0])}){resized}.{stressed}"

    def _other_batches(self, model: Model) -> list[Sample]:
        calls = edge_cases.other_batches(npz.load(self.samples[0].inputs), model)
        return [self.new_sample(call)._replace(resized=True, optional=True) for call in calls]

    def with_edge_cases(self, model: Model, flags: Feeds | None = None) -> Dataset:
        """Every dynamic axis at another size, which the model must take, and others if it takes them.

        ``flags`` are inputs whose other values are to be tried at that size too.
        """
        first = npz.load(self.samples[0].inputs)
        resized = synthetic.resized(first, model.inputs, self.pinned)
        sized = [] if resized is None else [resized, {**resized, **flags}] if flags else [resized]
        found = [self.new_sample(call)._replace(resized=True, optional=model.has_guessed_axes) for call in sized]
        found += [self.new_sample(call)._replace(optional=True) for call in edge_cases.left_padded(first)]
        return replace(self, edge_cases=found if self.pinned else found + self._other_batches(model))

    def narrowed(self, model: Model) -> Dataset:
        """For the same model with fewer dynamic axes: the samples that still fit it."""

        def fitting(samples: Sequence[Sample]) -> list[Sample]:
            return [one for one in samples if all(spec.fits(shapes_of(one)[spec.name]) for spec in model.inputs)]

        kept = replace(self, samples=fitting(self.samples), calibration=fitting(self.calibration))
        served = fitting([self.served] if self.served else ())
        edge_cases = [*_optional(kept.with_edge_cases(model).edge_cases), *served]
        return replace(kept, served=next(iter(served), None), edge_cases=edge_cases).with_stress_cases(model)

    def with_more_made_up(self, model: Model) -> Dataset:
        calls = (
            synthetic.make(model.inputs, shapes_of(self.samples[0]), seed) for seed in range(1, _SYNTHETIC_SAMPLES)
        )
        return replace(self, samples=[*self.samples, *map(self.new_sample, calls)])

    def split(self, model: Model) -> Dataset:
        """For building a result: without copies, and with every other input kept for calibration."""
        is_made_up = self.origin is Origin.SYNTHETIC and self.unit == "call" and not self.timed_generation
        samples = _distinct((self.with_more_made_up(model) if is_made_up else self).samples)
        splits = self.origin is Origin.USER and self.count(samples) >= _FEWEST_TO_SPLIT
        # Every other one, since a file may be sorted by class or by length.
        spare = list(dict.fromkeys(one.group for one in samples))[1::2][:_MOST_FOR_CALIBRATION] if splits else []
        kept = [sample for sample in samples if sample.group not in spare]
        typical = sorted(kept, key=lambda sample: os.path.getsize(sample.inputs))[len(kept) // 2]
        return replace(
            self,
            samples=[typical, *(sample for sample in kept if sample is not typical)],
            calibration=[sample for sample in samples if sample.group in spare],
            # A result takes any batch that its model takes, whatever size the user named.
            edge_cases=_optional([*self.edge_cases, *(self._other_batches(model) if self.pinned else ())]),
        )


def shapes_of(sample: Sample) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in npz.load(sample.inputs).items()}


def sizes_in(sample: Sample, inputs: Sequence[TensorSpec]) -> dict[str, int]:
    """Of each dynamic axis."""
    return axis_sizes(inputs, npz.load(sample.inputs))


def _shapes_in_words(sample: Sample) -> str:
    shown = [f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in shapes_of(sample).items()]
    return ", ".join([*shown[:3], "..."] if len(shown) > 3 else shown)


def _optional(samples: Sequence[Sample]) -> list[Sample]:
    return [sample._replace(optional=True) for sample in samples]


def digest_of_call(path: str) -> str:
    digest = blake2b(digest_size=16)
    for name, values in sorted(npz.load(path).items()):
        digest.update(f"{name}{values.shape}{values.dtype}".encode() + values.tobytes())
    return digest.hexdigest()


def _distinct(samples: Sequence[Sample]) -> list[Sample]:
    """A call that came twice could otherwise be on both sides of the split."""
    by_content: dict[str, Sample] = {}
    for sample in samples:
        by_content.setdefault(digest_of_call(sample.inputs), sample)
    return list(by_content.values())


def _refuse_all_nan(samples: Sequence[Sample]) -> None:
    """Every path would give NaN for it, and so agree with the original. A few NaN may stand for missing values."""
    for sample in samples:
        for name, values in npz.load(sample.inputs).items():
            if values.dtype.kind == "f" and values.size and np.isnan(values).all():
                raise UsageError(f"cannot use {sample.name}: '{name}' is NaN throughout, so it would prove nothing.")


def load_dataset(
    session: Session, model: Model, inputs: Inputs, amount: Amount = _FEW_INPUTS, needs_processing: bool = False
) -> Dataset:
    """A small model gets up to ``MOST_INPUTS``. For ``needs_processing``, see ``CallReader``."""
    reader = CallReader(
        session,
        model,
        inputs,
        amount._replace(most=max(amount.most, MOST_INPUTS)) if model.is_small else amount,
        needs_processing,
    )
    pinned = synthetic.parse_shapes(inputs.shapes, model.inputs)
    if inputs.columns and not inputs.name:
        raise UsageError("--columns names the columns of a table, so it needs --inputs.")
    if others := [spec for spec in model.inputs if spec.dtype.endswith("_type") and not spec.optional]:
        kind = others[0].dtype.removesuffix("_type")
        raise UsageError(f"{model.name} takes '{others[0].name}' as a {kind}, and optdoctor feeds only tensors.")
    flags: Feeds = {}
    if inputs.name:
        read = reader.read()
        dataset = Dataset(
            session.workspace(), Origin.USER, inputs.name, read.unit, processing=read.processing, notes=read.notes
        )
        samples = [dataset.annotated_sample(call, model) for call in read.calls]
        _refuse_all_nan(samples)
    elif model.example and not pinned and not isinstance(model.spec, ScriptedModel):  # its example is all ones
        dataset = Dataset(
            session.workspace(), Origin.EXAMPLE, "the model's example inputs", processing=reader.processing()
        )
        samples = [dataset.new_sample(npz.load(model.example))]
    else:
        dataset = Dataset(
            session.workspace(), Origin.SYNTHETIC, "made-up inputs", pinned=pinned, processing=reader.processing()
        )
        call = synthetic.make(model.inputs, pinned)
        # Flags are tried both ways, so that both branches of an If are taken.
        flags = {name: ~value for name, value in call.items() if value.dtype == bool and value.size == 1}
        samples = [dataset.new_sample(one) for one in ([call, {**call, **flags}] if flags else [call])]
    dataset = replace(dataset, samples=samples).with_edge_cases(model, flags)
    return dataset.serving(model, pinned) if inputs.name and pinned else dataset
