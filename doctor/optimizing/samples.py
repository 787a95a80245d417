"""Divide the user's calls: some to calibrate on, others to verify on, and odd ones to try the limits."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from doctor.models import made_up
from doctor.models.inputs import Calls
from doctor.models.opened import Opened, workspace
from doctor.report import WARNING, Finding
from doctor.wording import count
from matrix.lab import Lab
from probes.backends import BACKENDS
from probes.models import calls

#: Of inputs: the most that are read, the fewest that are split, and the fewest to verify on without a warning.
MOST, _FEWEST_TO_SPLIT, _ENOUGH = 128, 8, 16
TEXTS_IN_A_CALL = 4
_MOST_CALIBRATION_CALLS = 32
_MADE_UP_CALLS = 8
_MANY_ROWS, _SMALL_ROW = 67, 4096


class Samples(NamedTuple):
    """Each is a list of .npz files."""

    #: Empty if there is no real data to spare.
    calibration: list[str]
    verification: list[str]
    #: At another size, or padded on the other side. A result must also run on these.
    odd: list[str]
    #: The call that is timed.
    usual: str
    #: The numbers of inputs to verify and to calibrate on, and what one is: a text, a prompt or a call.
    counts: tuple[int, int]
    noun: str
    #: Where they came from.
    origin: str
    given: bool
    made_up: bool
    #: What to call each file in a message.
    names: Mapping[str, str]

    def _verified_on(self, calibrated: bool) -> int:
        """What was not calibrated is verified on every input."""
        return self.counts[0] if calibrated else sum(self.counts)

    def note(self, calibrated: bool) -> str:
        what = f"{count(self._verified_on(calibrated), self.noun)} from {self.origin}" if self.given else self.origin
        others = f", and calibrated on {self.counts[1]} others" * bool(calibrated and self.calibration)
        return f"Verified on {what}{others}."

    def findings(self, calibrated: bool) -> list[Finding]:
        given, verified_on = self.given, self._verified_on(calibrated)
        if given and verified_on >= _ENOUGH:
            return []
        what = f"only {count(verified_on, 'input')}" if given else "its example alone"
        return [
            Finding(
                "few-inputs",
                WARNING,
                f"The result was verified on {'made-up inputs' if self.made_up else what}",
                f"With under {_ENOUGH} real inputs to verify on, the dB on yours may be far from the figure here.",
                f"Give {2 * _ENOUGH} or more with --inputs. Half of them are kept for calibration.",
            )
        ]


def _distinct(groups: Sequence[Sequence[str]]) -> list[list[str]]:
    """A call that came twice could otherwise be on both sides."""
    seen: set[bytes] = set()

    def is_new(path: str) -> bool:
        digest = blake2b()
        for name, values in sorted(calls.load(path).items()):
            digest.update(f"{name}{values.shape}".encode() + values.tobytes())
        fresh = digest.digest() not in seen
        seen.add(digest.digest())
        return fresh

    return list(filter(None, ([path for path in group if is_new(path)] for group in groups)))


def _left_padded(call: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """A converted decoder may give NaN where a position has nothing to attend to."""
    mask = call.get("attention_mask")
    if mask is not None and mask.ndim == 2 and mask.shape[1] > 1:
        padded = np.ones_like(mask)
        padded[0, : max(mask.shape[1] // 4, 1)] = 0
        yield {**call, "attention_mask": padded}


def _other_batches(call: dict[str, np.ndarray], model: Opened) -> Iterator[dict[str, np.ndarray]]:
    """An export may have taken it for granted that there are several rows, or unrolled a loop over a few."""
    rows = {port.name for port in model.inputs if 0 in port.dynamic_axes and port.name in call}
    if any(len(call[name]) > 1 for name in rows):
        yield {name: values[:1] if name in rows else values for name, values in call.items()}
    # An id may stand for a whole vocabulary of logits.
    weight = sum(call[name][:1].size * (1 if call[name].dtype.kind == "f" else 100) for name in rows)
    if model.source.get("kind") == "factory" and 0 < weight <= _SMALL_ROW:
        yield {
            name: np.resize(one, (_MANY_ROWS, *one.shape[1:])) if name in rows else one for name, one in call.items()
        }


def is_calibrated(backend: str) -> bool:
    """Whether its results may have been fitted to the calibration's calls."""
    return BACKENDS[backend].only_quantized


def divide(lab: Lab, model: Opened, given: Calls, source: str | None) -> Samples:
    folder = workspace(lab)

    def kept(call: dict[str, np.ndarray]) -> str:
        path = os.path.join(folder, f"{len(os.listdir(folder))}.npz")
        calls.save(path, call)
        return path

    own = given.paths[: len(given.paths) - given.resized]
    first = calls.load(own[0])
    if given.made_up and not given.groups:
        shapes = {name: values.shape for name, values in first.items()}
        own += [kept(made_up.make(model.inputs, shapes, seed)) for seed in range(1, _MADE_UP_CALLS)]
    groups = _distinct(given.groups or [[path] for path in own])

    def inputs_in(chosen: Sequence[Sequence[str]]) -> int:
        return sum(len(calls.load(group[0])["input_ids"]) for group in chosen) if given.of_texts else len(chosen)

    splits = source and not given.made_up and inputs_in(groups) >= _FEWEST_TO_SPLIT
    # Every other one, since a file may be sorted by class or by length.
    spare = groups[1::2][:_MOST_CALIBRATION_CALLS] if splits else []
    checked = [group for group in groups if group not in spare]
    verification = [path for group in checked for path in group]
    odd = [
        *given.paths[len(given.paths) - given.resized :],
        *map(kept, (*_left_padded(first), *_other_batches(first, model))),
    ]
    noun = "text" if given.of_texts else "prompt" if given.groups else "call"
    usual = sorted(verification, key=os.path.getsize)[len(verification) // 2]
    calibration = [path for group in spare for path in group]
    counts, names = (inputs_in(checked), inputs_in(spare)), dict(zip(own, given.names, strict=False))
    origin = source or given.origin
    return Samples(calibration, verification, odd, usual, counts, noun, origin, bool(source), given.made_up, names)
