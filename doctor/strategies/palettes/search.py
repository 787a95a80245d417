"""Measure each layer's sensitivity, and then whole allocations of bits. Every threshold is in absolute dB."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from doctor.evaluation.criteria import Gate
from doctor.evaluation.evaluation import Evaluation
from doctor.models.calls import spread
from doctor.strategies.goal import Problem
from doctor.strategies.palettes.allocation import Allocation, Allocator
from doctor.wording import count
from probes.api.trials import Fidelity, Sample
from probes.backends.coreml import targets
from probes.backends.coreml.recipes import PaletteProbe

#: In multiplications, never in seconds: a busy machine must arrive at the same recipe as an idle one.
_WORK, _WORK_OF_A_JOB = 6e11, 2e11
_FEWEST_CALLS, _MOST_CALLS, _WATCHED_CALLS = 3, 32, 4
_CURVE = (2, 3, 4, 6, 8)
_HALVINGS = 6


class Point(NamedTuple):
    """An allocation, and what it gave on the samples that are kept for verifying."""

    allocation: Allocation
    bits: float
    size: int
    fidelity: Fidelity
    #: No layer has a palette.
    is_whole: bool

    @property
    def kind(self) -> str:
        return "uniform" if len(set(self.allocation)) < 2 else "mixed"

    def to_json(self, kind: str) -> dict[str, Any]:
        snr_db = round(self.fidelity.snr_db, 1)
        return {"kind": kind, "bits": round(self.bits, 3), "size_bytes": self.size, "snr_db": snr_db}


class PaletteSearch:
    """Raises ``BackendError`` if the package cannot be replayed."""

    def __init__(self, problem: Problem, converted: Evaluation, oldest_os: int) -> None:
        assert converted.run
        evaluator = problem.evaluator
        self._say, self._dataset = problem.say, evaluator.dataset
        self._executor = evaluator.session.executor(converted.target.backend, "Measuring")
        self._probe = PaletteProbe(converted.run.config, evaluator.criteria.logits)
        executor = evaluator.session.executor(converted.target.backend, "Measuring", evaluator.model.isolation)
        profile = executor.run(self._probe.profile, evaluator.model.spec, spread(self._dataset.samples, _WATCHED_CALLS))
        palettes = targets.palettes(oldest_os) if profile.layers else []
        self.allocator = Allocator(profile.layers, palettes, converted.size)
        # A layer is followed by half the model, on average.
        self._work_of_a_layer = max(profile.work * len(self.allocator.palettes) / 2, 1)
        self._points: dict[Allocation, Point] = {}
        self._mixed: dict[float, Point] = {}
        self.whole = self.measured(self.allocator.whole)

    @cached_property
    def samples(self) -> list[Sample]:
        """On which sensitivity is measured."""
        affordable = int(_WORK / self._work_of_a_layer / len(self.allocator.layers))
        calls = min(max(affordable, _FEWEST_CALLS), _MOST_CALLS)
        return spread(self._dataset.calibration or self._dataset.samples, calls)

    @cached_property
    def noises(self) -> np.ndarray:
        """By layer, palette and output."""
        keys, rows = [layer.key for layer in self.allocator.layers], []
        step = math.ceil(_WORK_OF_A_JOB / self._work_of_a_layer / len(self.samples))
        for first in range(0, len(keys), step):
            which = f"layers {first + 1} to {min(first + step, len(keys))} of {len(keys)}"
            self._say(f"measuring {which} at each palette size, on {count(len(self.samples), 'call')}")
            batch = keys[first : first + step]
            rows += self._executor.run(self._probe.noise, self.samples, batch, self.allocator.palettes)
        return np.array(rows)

    def measured(self, allocation: Allocation) -> Point:
        if allocation not in self._points:
            found = self._executor.run(
                self._probe.fidelity, list(self._dataset.samples), self.allocator.changes(allocation)
            )
            bits, size = self.allocator.average(allocation), self.allocator.size(allocation)
            point = Point(allocation, bits, size, found, is_whole=allocation == self.allocator.whole)
            self._say(f"{point.kind}, {point.bits:.2f} bits: {found.snr_db:.1f} dB")
            self._points[allocation] = point
        return self._points[allocation]

    def uniform(self, budget: float) -> Point:
        return self.measured(self.allocator.uniform(self.allocator.largest_within(budget)))

    def within(self, budget: float) -> Point:
        """The best for a budget. Errors do not always add up as planned, so an even spread competes too."""
        if budget >= self.whole.bits:
            return self.whole
        if budget not in self._mixed:
            rivals = self.measured(self.allocator.mixed(self.noises, budget)), self.uniform(budget)
            self._mixed[budget] = max(rivals, key=lambda point: point.fidelity.snr_db)
        return self._mixed[budget]

    def _passing(self, gate: Gate) -> list[Point]:
        return sorted((one for one in self._points.values() if not gate.miss(one.fidelity)), key=lambda one: one.size)

    def reaching(self, gate: Gate) -> list[Point]:
        """Those that pass, from the smallest, which is found by halving the budget."""
        self.curves()
        if self._passing(gate) and gate.miss(self.within(1).fidelity):
            high = self._passing(gate)[0].bits
            low = max((bits for bits in self._mixed if bits < high), default=1.0)
            for _ in range(_HALVINGS):
                point = self.within(middle := (low + high) / 2)
                low, high = (middle, high) if gate.miss(point.fidelity) else (low, min(middle, point.bits))
        return self._passing(gate)

    def curves(self) -> list[dict[str, Any]]:
        points = (pair for bits in _CURVE for pair in (("mixed", self.within(bits)), ("uniform", self.uniform(bits))))
        return [point.to_json(kind) for kind, point in dict.fromkeys(points)]

    @property
    def has_begun(self) -> bool:
        return bool(self._mixed)

    def note(self) -> str:
        which = "apart from" if self._dataset.calibration else "among"
        layers, calls = count(len(self.allocator.layers), "layer"), count(len(self.samples), "call")
        return f"The sensitivity of {layers} was measured on {calls}, {which} those verified on."

    def sensitivity(self) -> dict[str, Any]:
        decibels = (-10 * np.log10(self.noises.max(2))).round(1).tolist()
        return {
            layer.name: {"weights": layer.size, "snr_db": dict(zip(self.allocator.palettes, row, strict=True))}
            for layer, row in zip(self.allocator.layers, decibels, strict=True)
        }
