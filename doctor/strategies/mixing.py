"""Which layers to keep in float: those whose error at the output is largest for what rounding them saves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from doctor.strategies.knapsack import least_within
from probes.api.recipes import Layer


class Mix(NamedTuple):
    #: The nodes that stay in float.
    keep: tuple[str, ...]
    #: The share of int8's gain that they give up.
    cost: float
    #: How much less noisy than all in int8 it should be, as the layers' errors add up.
    gain_db: float


class Mixer:
    """A layer's share of the gain is that of the multiplications, or ``by_size`` that of the weights."""

    def __init__(self, layers: Sequence[Layer], by_size: bool) -> None:
        self._layers = layers
        savings = np.array([layer.weights if by_size else layer.work for layer in layers], float)
        noises, none = np.array([layer.noise for layer in layers]), np.zeros(len(layers))
        # The first option is int8, and the second float.
        self._costs = np.stack([none, savings / max(savings.sum(), 1)], 1)
        self._noises = np.stack([noises / noises.sum(), none], 1)

    def _mix(self, chosen: np.ndarray) -> Mix:
        keep = tuple(
            node for layer, is_kept in zip(self._layers, chosen, strict=True) if is_kept for node in layer.nodes
        )
        cost, noise = (table[np.arange(len(chosen)), chosen].sum() for table in (self._costs, self._noises))
        return Mix(keep, float(cost), -10 * math.log10(noise) if noise else math.inf)

    def cheapest(self, gain_db: float) -> Mix:
        return self._mix(least_within(10 ** (-gain_db / 10), self._noises, self._costs))

    def most_accurate_within(self, cost: float) -> Mix:
        return self._mix(least_within(cost, self._costs, self._noises))
