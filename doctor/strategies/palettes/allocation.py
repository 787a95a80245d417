"""Spend a budget of bits where it removes the most noise. It is a knapsack with one choice for each layer."""

from collections.abc import Sequence

import numpy as np

from probes.backends.coreml.recipes import Layer

#: The bits of each layer, in the layers' order.
Allocation = tuple[int, ...]

_STEPS = 4096
_BALANCING_ROUNDS = 4
#: What a palette adds to a package beside its entries: a header, padding and a longer op.
_PALETTE_BYTES = 100
#: Larger palettes may make a package this much larger than a uniform one of the same average.
_SAME_SIZE = 1.01


def _cheapest(costs: np.ndarray, noises: np.ndarray, budget: float) -> np.ndarray:
    """An option for each row. Of the partial choices that cost about the same, only the least noisy goes on."""
    costs, budget = costs - costs.min(1, keepdims=True), budget - costs.min(1).sum()
    order, width = np.argsort(costs.max(1), kind="stable"), costs.shape[1]
    cost, noise, trail = np.zeros(1), np.zeros(1), []
    for row in order:
        cost, noise = np.add.outer(cost, costs[row]).ravel(), np.add.outer(noise, noises[row]).ravel()
        kept = np.lexsort((noise, cost))
        kept = kept[cost[kept] <= budget]
        kept = kept[noise[kept] < np.minimum.accumulate(np.append(np.inf, noise[kept][:-1]))]
        if len(kept) > _STEPS:
            step = np.ceil(cost[kept] * _STEPS / cost[kept[-1]])
            kept = kept[np.append(step[1:] != step[:-1], True)]
        cost, noise = cost[kept], noise[kept]
        trail.append(kept)
    chosen, at = np.zeros(len(costs), int), len(cost) - 1
    for row, kept in zip(order[::-1], trail[::-1], strict=True):
        at, chosen[row] = divmod(int(kept[at]), width)
    return chosen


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
            chosen = _cheapest(sizes * options + widths * entries, noises @ weights, budget * self.weights)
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
