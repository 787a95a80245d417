"""SmoothQuant for ONNX Runtime's quantizers, with an alpha of its own for each layer.

Activations get one scale for the whole tensor, so a few loud channels leave the others almost no levels. Dividing
a channel and multiplying its row of weights by the same factor changes nothing in float, and moves the error into
the weights, which have a scale for each output. The factors are those for which the two errors are least together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from probes.backends.onnxruntime import graphs
from probes.backends.onnxruntime.activations import activations

_ALPHAS = (0.3, 0.5, 0.65, 0.8, 1.0)
#: A layer whose error would keep more than this share is not worth the multiplication.
_LEAST_GAIN = 0.8
#: A channel that was quiet on these calls may be loud on others, so it counts as this much of the usual one.
_QUIETEST = 0.5


class _Channels(NamedTuple):
    """Of one activation, with a row for each call."""

    lowest: np.ndarray
    highest: np.ndarray
    power: np.ndarray


def _observed(model: Any, names: Sequence[str], calls: Sequence[str], is_large: bool) -> dict[str, _Channels]:
    rows: dict[str, list[Any]] = defaultdict(list)
    for name, values in activations(model, names, calls, is_large):
        rows[name].append((values.min(0), values.max(0), np.square(values).mean(0)))
    return {name: _Channels(*np.swapaxes(np.array(each), 0, 1)) for name, each in rows.items()}


def _error(seen: _Channels, weights: np.ndarray, factors: np.ndarray, weight_levels: int) -> float:
    """The power of the rounding errors in the product, but for a constant. ``weights`` are magnitudes, by input."""
    ranges = (seen.highest / factors).max(1).clip(min=0) - (seen.lowest / factors).min(1).clip(max=0)
    scaled = weights * factors[:, None]
    of_activations = np.square(ranges / 255).mean() * np.einsum("ij,ij->", scaled, scaled)
    of_weights = np.square(scaled.max(0) / weight_levels).sum() * (seen.power.mean(0) / np.square(factors)).sum()
    return float(of_activations + of_weights)


def best_factors(seen: _Channels, weights: np.ndarray, weight_levels: int) -> np.ndarray | None:
    """None if the layer is best left as it is."""

    def floored(sizes: np.ndarray) -> np.ndarray:
        return np.maximum(sizes, max(_QUIETEST * float(np.median(sizes)), 1e-3 * float(sizes.max()), 1e-12))

    weights = np.abs(weights)
    loudness, weight_sizes = floored(np.maximum(seen.highest, -seen.lowest).max(0)), floored(weights.max(1))
    choices = [loudness**alpha / weight_sizes ** (1 - alpha) for alpha in _ALPHAS]
    errors = [_error(seen, weights, factors, weight_levels) for factors in choices]
    if not min(errors) < _LEAST_GAIN * _error(seen, weights, np.ones_like(loudness), weight_levels):
        return None
    return choices[int(np.argmin(errors))].astype(np.float32)


def smooth(path: str, folder: str, calls: Sequence[str], weight_levels: int) -> str:
    model, is_large = graphs.load(path), graphs.is_large(path)
    graph, by_input = model.graph, graphs.products_by_input(model.graph)
    scalings = {}
    for name, seen in _observed(model, list(by_input), calls, is_large).items():
        products = by_input[name]
        weights = np.concatenate([np.moveaxis(one.values, one.output_axis, 1) for one in products], 1)
        if (factors := best_factors(seen, weights, weight_levels)) is None:
            continue
        graph.initializer.append(numpy_helper.from_array(1 / factors, f"{name}/smoothing"))
        scaling = helper.make_node("Mul", [name, f"{name}/smoothing"], [f"{name}/smoothed"], f"{name}/smooth")
        scalings[products[0].node.name] = scaling
        for product in products:
            scaled = product.values * np.expand_dims(factors, product.output_axis)
            product.weight.CopyFrom(numpy_helper.from_array(scaled, product.weight.name))
            product.node.input[0] = scaling.output[0]
    graphs.replace_nodes(graph, [one for node in graph.node for one in (scalings.get(node.name), node) if one])
    return graphs.save(model, folder, is_large)
