"""Measure each layer's sensitivity, and then whole recipes. Every threshold is in absolute dB."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from doctor.models.given import spread
from doctor.optimizing.candidate import size_of
from doctor.optimizing.goal import Gate
from doctor.palettizing.budget import Layer, Ledger, Recipe
from doctor.palettizing.conversion import Converted
from doctor.palettizing.package import ask
from doctor.wording import count
from probes.backends.coreml import targets
from probes.models.fidelity import Fidelity

#: In multiplications, never in seconds: a busy machine must arrive at the same recipe as an idle one.
_WORK, _WORK_OF_A_JOB = 6e11, 2e11
_FEWEST_CALLS, _MOST_CALLS, _WATCHED_CALLS = 3, 32, 4
_CURVE = (2, 3, 4, 6, 8)
_HALVINGS = 6


class Point(NamedTuple):
    """A recipe, and what it gave on the calls that are kept for verifying."""

    recipe: Recipe
    bits: float
    size: int
    fidelity: Fidelity

    @property
    def is_uniform(self) -> bool:
        return len(set(self.recipe)) < 2

    def to_json(self, kind: str) -> dict[str, Any]:
        snr_db = round(self.fidelity.snr_db, 1)
        return {"kind": kind, "bits": round(self.bits, 3), "size_bytes": self.size, "snr_db": snr_db}


class Search:
    def __init__(self, converted: Converted, target: int) -> None:
        assert converted.fidelity
        self._job, self._package, self._pairs = converted.job, converted.package, converted.track.verification
        arguments = {"source": self._job.model.source, "inputs": spread(self._job.samples.verification, _WATCHED_CALLS)}
        found = ask(self._job.lab, "measuring:describe", "Measuring", package=self._package._asdict(), **arguments)
        layers = [Layer(*layer) for layer in found["layers"]]
        self.ledger = Ledger(
            layers, targets.palettes(target) * bool(layers), size_of(os.path.dirname(self._package.path))
        )
        self.overflows: list[str] = found["overflow"]
        # A layer is followed by half the model, on average.
        self._work_of_a_layer = max(found["work"] * len(self.ledger.palettes) / 2, 1)
        self.whole = self._point(self.ledger.whole, converted.fidelity)
        self._points = {self.whole.recipe: self.whole}
        self._mixed: dict[float, Point] = {}

    @cached_property
    def calls(self) -> list[str]:
        """On which sensitivity is measured."""
        affordable = int(_WORK / self._work_of_a_layer / len(self.ledger.layers))
        samples = self._job.samples
        return spread(samples.calibration or samples.verification, min(max(affordable, _FEWEST_CALLS), _MOST_CALLS))

    @cached_property
    def noises(self) -> np.ndarray:
        """By layer, palette and output."""
        job, keys, rows = self._job, [layer.key for layer in self.ledger.layers], []
        step = math.ceil(_WORK_OF_A_JOB / self._work_of_a_layer / len(self.calls))
        arguments = {"package": self._package._asdict(), "sizes": self.ledger.palettes, "logits": job.logits}
        for first in range(0, len(keys), step):
            which = f"layers {first + 1} to {min(first + step, len(keys))} of {len(keys)}"
            job.say(f"measuring {which} at each palette size, on {count(len(self.calls), 'call')}")
            layers = keys[first : first + step]
            rows += ask(job.lab, "measuring:sense", "Measuring", layers=layers, inputs=self.calls, **arguments)
        return np.array(rows)

    def _point(self, recipe: Recipe, fidelity: Fidelity) -> Point:
        return Point(recipe, self.ledger.average(recipe), self.ledger.size(recipe), fidelity)

    def measured(self, recipe: Recipe) -> Point:
        if recipe not in self._points:
            job = self._job
            found = self._package.replayed(job.lab, self._pairs, job.logits, self.ledger.changes(recipe))
            point = self._points[recipe] = self._point(recipe, found)
            job.say(f"{'uniform' if point.is_uniform else 'mixed'}, {point.bits:.2f} bits: {found.snr_db:.1f} dB")
        return self._points[recipe]

    def uniform(self, budget: float) -> Point:
        return self.measured(self.ledger.uniform(self.ledger.largest_within(budget)))

    def within(self, budget: float) -> Point:
        """The best recipe for a budget. Errors do not always add up as planned, so an even spread competes too."""
        if budget >= self.whole.bits:
            return self.whole
        if budget not in self._mixed:
            rivals = self.measured(self.ledger.mixed(self.noises, budget)), self.uniform(budget)
            self._mixed[budget] = max(rivals, key=lambda point: point.fidelity.snr_db)
        return self._mixed[budget]

    def _passing(self, gate: Gate) -> list[Point]:
        passing = (point for point in self._points.values() if not gate.miss(point.fidelity))
        return sorted(passing, key=lambda point: point.size)

    def reaching(self, gate: Gate) -> list[Point]:
        """The recipes that pass, from the smallest, which is found by halving the budget."""
        self.curves()
        if self._passing(gate) and gate.miss(self.within(1).fidelity):
            high = self._passing(gate)[0].bits
            low = max((bits for bits, point in self._mixed.items() if bits < high), default=1.0)
            for _ in range(_HALVINGS):
                point = self.within(middle := (low + high) / 2)
                low, high = (middle, high) if gate.miss(point.fidelity) else (low, min(middle, point.bits))
        return self._passing(gate)

    def curves(self) -> list[dict[str, Any]]:
        def points() -> Iterator[tuple[str, Point]]:
            for bits in _CURVE:
                yield "mixed", self.within(bits)
                yield "uniform", self.uniform(bits)

        return [point.to_json(kind) for kind, point in dict.fromkeys(points())]

    @property
    def has_begun(self) -> bool:
        return bool(self._mixed)

    def note(self) -> str:
        which = "apart from" if self._job.samples.calibration else "among"
        layers, calls = count(len(self.ledger.layers), "layer"), count(len(self.calls), "call")
        return f"The sensitivity of {layers} was measured on {calls}, {which} those verified on."

    def sensitivity(self) -> dict[str, Any]:
        decibels = (-10 * np.log10(self.noises.max(2))).round(1).tolist()
        return {
            layer.name: {"weights": layer.size, "snr_db": dict(zip(self.ledger.palettes, row, strict=True))}
            for layer, row in zip(self.ledger.layers, decibels, strict=True)
        }
