"""The layers to keep in float, against trying every choice."""

from itertools import combinations

import numpy as np
import pytest

from doctor.strategies.mixing import Mixer
from probes.api.recipes import Layer


@pytest.mark.parametrize("by_size", [False, True])
@pytest.mark.parametrize("gain_db", [1, 4, 12])
def test_no_cheaper_choice_gains_as_much(gain_db, by_size):
    random = np.random.default_rng(gain_db)
    layers = [Layer((name,), *random.integers(1, 1000, 2), 10 ** random.uniform(-5, -2)) for name in "abcdefgh"]
    allowed = sum(layer.noise for layer in layers) * 10 ** (-gain_db / 10)
    choices = (kept for number in range(9) for kept in combinations(layers, number))
    enough = [kept for kept in choices if sum(layer.noise for layer in layers if layer not in kept) <= allowed]
    best = min(enough, key=lambda kept: sum(layer.weights if by_size else layer.work for layer in kept))
    mixer = Mixer(layers, by_size)
    assert (mix := mixer.cheapest(gain_db)).keep == tuple(layer.nodes[0] for layer in best)
    assert mix.gain_db >= gain_db
    assert mixer.most_accurate_within(mix.cost + 1e-9).keep == mix.keep
