"""Gradients that no backend computed: finite differences of an op's float64 reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

import numpy as np

#: Finite differences are no more precise than this.
TOLERANCE = 1e-6
_STEP = 1e-5
#: The slopes on either side of a kink differ by more than this share of them.
_KINK = 1e-2
_MOST_POSITIONS = 256


def cotangents(outputs: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    """By the position of each float output. They are exact in every float dtype."""
    random, weights = np.random.RandomState(0), np.array([-1.5, -1, -0.5, 0.5, 0.75, 1, 1.25, 1.5], np.float32)
    floats = (pair for pair in enumerate(outputs) if pair[1].dtype.kind == "f")
    return {position: np.asarray(random.choice(weights, output.shape)) for position, output in floats}


def gradient(reference: Callable[..., list[np.ndarray]], inputs: Sequence[np.ndarray], which: int) -> np.ndarray:
    """Of the outputs' sum, weighted by their ``cotangents``.

    It is NaN where it is not to be compared: at a kink or a tie, and at all but some positions of a large input.
    """
    values, usual = np.array(inputs[which]), reference(inputs)
    weights, found = cotangents(usual), np.full(values.shape, np.nan)

    def slope(position: int, step: float) -> float:
        moved = values.copy()
        moved.flat[position] += step
        outputs = reference([*inputs[:which], moved, *inputs[which + 1 :]])
        if any(outputs[number].shape != usual[number].shape for number in weights):
            return np.nan
        return float(sum(np.sum((outputs[number] - usual[number]) * weights[number]) for number in weights) / step)

    with np.errstate(all="ignore"):
        for position in np.random.RandomState(0).permutation(values.size)[:_MOST_POSITIONS].tolist():
            step = _STEP * max(abs(values.flat[position]), 1)
            right, left = slope(position, step), slope(position, -step)
            if abs(right - left) <= _KINK * (abs(right + left) / 2 + _KINK * 10) and np.isfinite(right + left):
                found.flat[position] = (right + left) / 2
    return found
