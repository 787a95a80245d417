"""Spend a budget of bits where it removes the most noise. It is a knapsack with one choice for each layer."""

from collections.abc import Sequence

import numpy as np

from doctor.strategies.knapsack import least_within
from probes.backends.coreml.recipes import Layer

#: The bits of each layer, in the layers' order.
Allocation = tuple[int, ...]

_BALANCING_ROUNDS = 4
#: What a palette adds to a package beside its entries: a header, padding and a longer op.
_PALETTE_BYTES = 100
#: Larger palettes may make a package this much larger than a uniform one of the same average.
_SAME_SIZE = 1.01


class Allocator:
    """What an allocation of bits costs, and the best one for a budget."""

    def __init__(self, layers: Sequence[Layer], palettes: Sequence[int], package_bytes: int) -> None:
        self.layers, self.palettes, self._package_bytes = layers, palettes, package_bytes
        self.whole: Allocation = tuple(layer.bits for layer in layers)
        self.weights = sum(layer.size for layer in layers)

    def uniform(self, bits: int) -> Allocation:
        return (bits,) * len(self.layers)

    def largest_within(self, bits: float) -> int:
        return max(size for size in self.palettes if size <= bits)

    def changes(self, allocation: Allocation) -> dict[str, int]:
        return {layer.key: bits for layer, bits in zip(self.layers, allocation, strict=True) if bits < layer.bits}

    def average(self, allocation: Allocation) -> float:
        total = sum(layer.size * bits for layer, bits in zip(self.layers, allocation, strict=True))
        return total / max(self.weights, 1)

    def size(self, allocation: Allocation) -> int:
        """Of its package, to within a few bytes a layer."""
        return self._package_bytes + sum(
            _PALETTE_BYTES + ((layer.bits << bits) - layer.size * (layer.bits - bits)) // 8
            for layer, bits in zip(self.layers, allocation, strict=True)
            if bits < layer.bits
        )

    def _balanced(self, noises: np.ndarray, budget: float, free: int) -> Allocation:
        """The worst output counts, so it gets more weight in each round. Palettes above ``free`` bits cost room."""
        options = np.array([[*self.palettes, layer.bits] for layer in self.layers])
        sizes, widths = (np.array(column)[:, None] for column in list(zip(*self.layers, strict=True))[2:])
        entries = np.where(options < widths, np.maximum(2.0**options - 2**free, 0), 0)
        noises, rows = np.pad(noises, ((0, 0), (0, 1), (0, 0))), np.arange(len(options))
        weights, tried = np.ones(noises.shape[2]), []
        for _ in range(_BALANCING_ROUNDS if len(weights) > 1 else 1):
            chosen = least_within(budget * self.weights, sizes * options + widths * entries, noises @ weights)
            totals = noises[rows, chosen].sum(0)
            tried.append((totals.max(), tuple(options[rows, chosen].tolist())))
            weights = weights * np.maximum(totals / (totals.max() or 1), 0.1)
        return min(tried)[1]

    def mixed(self, noises: np.ndarray, budget: float) -> Allocation:
        """``noises`` is by layer, palette and output. The result is no larger than an even spread would be."""
        even = self.largest_within(budget)
        room = _SAME_SIZE * (self.size(self.uniform(even)) + (budget - even) * self.weights / 8)
        for free in (size for size in reversed(self.palettes) if size >= even):
            if self.size(allocation := self._balanced(noises, budget, free)) <= room:
                break
        return allocation
