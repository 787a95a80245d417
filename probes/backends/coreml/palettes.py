"""Palettes by exact k-means, which draws no random number, and packages that store them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from hashlib import blake2b
from importlib import import_module

import coremltools as ct
import numpy as np

from probes.api.errors import BackendError, stage
from probes.api.outcome import Status
from probes.backends.coreml import converting, program
from probes.backends.coreml.recipes import Layer

_EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
_BINS_FOR_AN_ENTRY, _FEWEST_BINS, _POLISHING_ROUNDS = 8, 1024, 20


class Weight:
    """k-means needs only how often each value occurs, and float16 has few values."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = values
        self._by_table = values.dtype == np.float16 and values.size > _EVERY_HALF.size

    @cached_property
    def _histogram(self) -> tuple[np.ndarray, np.ndarray]:
        if not self._by_table:
            points, counts = np.unique(self._values.astype(np.float64), return_counts=True)
            return points, counts
        counts = np.bincount(self._values.view(np.uint16).ravel(), minlength=_EVERY_HALF.size)
        points, merged = np.unique(_EVERY_HALF[counts > 0].astype(np.float64), return_inverse=True)
        return points, np.bincount(merged, counts[counts > 0])

    def _means(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the runs of values that begin there, and how many values each has."""
        points, counts = self._histogram
        starts = np.unique(np.append(starts[starts < len(points)], 0))
        totals = np.add.reduceat(counts, starts)
        return np.add.reduceat(points * counts, starts) / totals, totals

    def _centres(self, entries: int) -> np.ndarray:
        """Bins are as dense as the best palette's entries: the cube root of the values' density."""
        points, counts = self._histogram
        if len(points) <= entries:
            return points
        mass = np.cumsum(np.cbrt(counts * np.square(np.gradient(points))))
        edges = np.linspace(0, mass[-1], max(_FEWEST_BINS, _BINS_FOR_AN_ENTRY * entries))
        bins, totals = self._means(np.searchsorted(mass, edges) if len(points) > len(edges) else np.arange(len(points)))
        centres = np.array(import_module("coremltools._deps.kmeans1d").cluster(bins, entries, weights=totals).centroids)
        for _ in range(_POLISHING_ROUNDS):
            centres, _ = self._means(np.searchsorted(points, (centres[1:] + centres[:-1]) / 2))
        return centres

    def palette(self, bits: int) -> np.ndarray:
        centres = self._centres(1 << bits)
        return np.pad(centres, (0, (1 << bits) - len(centres)), "edge").astype(self._values.dtype)

    def looked_up(self, palette: np.ndarray, table: np.ndarray) -> np.ndarray:
        """For each value, what ``table`` has at the place of the nearest entry."""
        borders = (palette[1:].astype(np.float64) + palette[:-1]) / 2
        if self._by_table:
            return table[np.searchsorted(borders, _EVERY_HALF)][self._values.view(np.uint16)]
        return table[np.searchsorted(borders, self._values)]


@lru_cache(maxsize=1)
def _known(path: str) -> dict[tuple[str, int], np.ndarray]:
    return {}


def _palette(path: str, name: str, bits: int, weight: Weight) -> np.ndarray:
    known = _known(path)
    if (name, bits) not in known:
        known[name, bits] = weight.palette(bits)
    return known[name, bits]


def weight_of(path: str, name: str) -> Weight:
    return Weight(program.opened(path).constants[name].values)


def rounded(path: str, name: str, bits: int, weight: Weight | None = None) -> np.ndarray:
    """The weight as a palette of that size gives it back, in float32."""
    weight = weight or weight_of(path, name)
    palette = _palette(path, name, bits, weight)
    return weight.looked_up(palette, palette.astype(np.float32))


def _indexed(path: str, name: str, bits: int, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    weight = Weight(values)
    palette = _palette(path, name, bits, weight)
    return palette, weight.looked_up(palette, np.arange(len(palette)).astype(np.uint8)).ravel()


def _digest(values: np.ndarray) -> str:
    return blake2b(np.ascontiguousarray(values, np.float32).data, digest_size=16).hexdigest()


def write(path: str, recipe: Mapping[str, int], folder: str) -> tuple[str, dict[str, str]]:
    """Gives the new package's path, and a digest of what each weight should now hold."""
    optimize, opened = ct.optimize.coreml, program.opened(path)
    configs = {
        opened.constants[name].op_name: optimize.OpPalettizerConfig(
            mode="custom", lut_function=partial(_indexed, path, name, bits), weight_threshold=0
        )
        for name, bits in recipe.items()
    }
    with stage("convert"):
        saved = converting.save(
            optimize.palettize_weights(opened.model, optimize.OptimizationConfig(op_name_configs=configs)), folder
        )
    digests = {
        name: _digest(rounded(path, name, recipe[name]) if name in recipe else constant.values)
        for name, constant in opened.weights.items()
    }
    return saved, digests


def read_back(path: str) -> list[tuple[str, int]]:
    """The digest and the bits of each weight that a package stores. The converter may have renamed them."""
    return [(_digest(constant.values), constant.bits) for constant in program.opened(path).weights.values()]


def apply(path: str, bits: Mapping[Layer, int], folder: str) -> str:
    """coremltools skips a weight in silence, so each must be found again with its values and its bits."""
    saved, digests = write(path, {layer.key: size for layer, size in bits.items() if size < layer.bits}, folder)
    program.opened.cache_clear()
    stored = set(read_back(saved))
    if lost := [layer.name for layer, size in bits.items() if (digests[layer.key], size) not in stored]:
        why = f"the saved package does not have the recipe's bits in {', '.join(lost[:3])}"
        raise BackendError(Status.WRONG, "compare", why)
    return saved
