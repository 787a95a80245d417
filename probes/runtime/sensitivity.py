"""What rounding each layer alone does to a model's outputs, and what it saves."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from probes.api.recipes import Layer
from probes.prediction.loop import cache_names, present_name
from probes.runtime import npz
from probes.runtime.fidelity import Comparison, Meter

#: In multiplications, never in seconds: a busy machine must arrive at the same layers as an idle one.
_WORK = 8e11
_MOST_CALLS, _FEWEST_GROUPS, _MOST_GROUPS = 4, 12, 100
#: In a generative model's decoder, neighbouring layers differ widely in how well they take 4 bits.
_EFFORT_ON_A_DECODER = 2
#: An op that only streams through memory takes about as long for a value as so many multiplications do.
WORK_OF_A_VALUE = 32
#: A layer whose rounding changes nothing on these calls, or ruins all, still needs a place in a sum.
_LEAST_NOISE, _MOST_NOISE = 1e-12, 100.0


class QuantizationSimulator(Protocol):
    """A float model in which any layers can be made to round as a quantizer would, without building it again."""

    def layers(self, feeds: Mapping[str, Any]) -> list[Layer]:
        """In running order, with their work on this call, and no noise yet."""

    def run(self, feeds: Mapping[str, Any], rounding: Sequence[int]) -> dict[str, np.ndarray]:
        """With the layers at these positions switched on."""


def measure(simulator: QuantizationSimulator, calls: Sequence[str]) -> list[Layer]:
    """Of a model too large to run once for each layer, neighbouring layers are measured together."""
    by_size = sorted(calls, key=os.path.getsize)
    # The smaller calls cost less, and the smallest third may be unlike the rest, so it comes last.
    by_size = by_size[len(by_size) // 3 :] + by_size[: len(by_size) // 3]
    first_call = npz.load(by_size[0])
    if not (layers := simulator.layers(first_call)):
        return []
    is_decoder = bool(cache_names(first_call))
    effort = _EFFORT_ON_A_DECODER if is_decoder else 1
    runs = effort * _WORK / max(sum(layer.work for layer in layers), 1)
    step = math.ceil(len(layers) / min(max(runs, _FEWEST_GROUPS), effort * _MOST_GROUPS))
    groups = [range(first, min(first + step, len(layers))) for first in range(0, len(layers), step)]
    # After softmax, only the few inputs on which the model is unsure would count. A decoder has many tokens.
    meters = [Meter(has_softmax=is_decoder) for _ in groups]
    for feeds in map(npz.load, by_size[: min(max(int(runs / len(groups)), 1), _MOST_CALLS)]):
        true = simulator.run(feeds, ())
        true = {name: values for name, values in true.items() if not (is_decoder and name.startswith(present_name("")))}
        for group, meter in zip(groups, meters):
            meter.add(Comparison(feeds, true, simulator.run(feeds, group)))
    return [
        Layer(
            tuple(name for position in group for name in layers[position].nodes),
            sum(layers[position].work for position in group),
            sum(layers[position].weights for position in group),
            min(max(10 ** (-meter.result().snr_db / 10), _LEAST_NOISE), _MOST_NOISE),
        )
        for group, meter in zip(groups, meters)
    ]
