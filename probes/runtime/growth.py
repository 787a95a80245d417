"""Foresee a stress case that would fill the memory, because a few floats set the size of the outputs.

A hundred times the scales of a Resize gives a hundred million times the values.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Callable

import numpy as np

from probes.api.errors import tolerating_refusal
from probes.api.trials import MOST_IN_A_SETTING

#: In values, and as a multiple of the usual call's.
_HUGE, _MOST_GROWTH = 20_000_000, 8


def size_of(outputs: Mapping[str, np.ndarray]) -> int:
    return sum(values.size for values in outputs.values())


class Growth:
    """How a model's outputs grow with each float of its settings, from runs near the ``usual`` call."""

    def __init__(
        self,
        run: Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]],
        usual: Mapping[str, np.ndarray],
        usual_size: int,
    ) -> None:
        self._run, self._usual, self._usual_size = run, usual, max(usual_size, 1)
        self._powers: dict[str, list[float]] = {}

    def _size_ratio(self, name: str, factors: np.ndarray | float) -> float:
        """0 if the model refuses."""
        values = self._usual[name]
        with tolerating_refusal():
            return (
                size_of(self._run({**self._usual, name: np.asarray(values * factors, values.dtype)})) / self._usual_size
            )
        return 0.0

    def _powers_of(self, name: str) -> list[float]:
        """For each value, the power of it by which the outputs grow. Most inputs set no size, which one run shows."""
        if name not in self._powers:
            values = self._usual[name]
            doublings = (1 + np.eye(values.size)).reshape(values.size, *values.shape)
            sets_a_size = self._size_ratio(name, 0.5) != 1
            self._powers[name] = [
                math.log2(max(self._size_ratio(name, one), 1)) if sets_a_size else 0 for one in doublings
            ]
        return self._powers[name]

    def _rules_out_setting(self, name: str, values: np.ndarray) -> bool:
        usual = self._usual[name].ravel()
        ratios = [float(new) / float(old) if old else 1.0 for new, old in zip(values.flat, usual)]
        # With a scale for each axis of a picture, the first two ones are those of the batch and the channels.
        is_per_axis = any(one.ndim == usual.size > 2 for one in self._usual.values())
        fixed = np.flatnonzero(usual == 1)[:2].tolist() if is_per_axis else []
        invalid = [position for position, ratio in enumerate(ratios) if ratio < 0 or (position in fixed and ratio != 1)]
        if not invalid and all(ratio <= 2 for ratio in ratios):
            return False
        powers = self._powers_of(name)
        growth = math.prod(max(ratio, 1) ** power for ratio, power in zip(ratios, powers))
        return self.is_huge(self._usual_size * growth) or any(powers[position] for position in invalid)

    def rules_out(self, inputs: Mapping[str, np.ndarray]) -> bool:
        """A huge size, or one that no user gives and on which runtimes differ: negative, or of other channels."""
        return any(
            self._rules_out_setting(name, inputs[name])
            for name, usual in self._usual.items()
            if usual.dtype.kind == "f" and usual.size <= MOST_IN_A_SETTING
            if name in inputs and inputs[name].shape == usual.shape
        )

    def is_huge(self, size: float) -> bool:
        return size > max(_HUGE, _MOST_GROWTH * self._usual_size)
