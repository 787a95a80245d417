"""The knapsack against trying every recipe."""

from itertools import product

import numpy as np
import pytest

from doctor.strategies.palettes.allocation import Allocator
from probes.backends.coreml.recipes import Layer

PALETTES = (1, 2, 3, 4, 6, 8)


def allocator_of(sizes):
    layers = [Layer(str(number), str(number), int(size), 16) for number, size in enumerate(sizes)]
    return Allocator(layers, PALETTES, 2 * int(sum(sizes)) + 2000)


def noises_of(random, layers, outputs=1):
    return 10 ** random.uniform(-4, 0, (layers, 1, outputs)) * 4.0 ** -np.array(PALETTES)[:, None]


@pytest.mark.parametrize("budget", [1, 2.5, 4, 5, 12])
def test_no_recipe_within_the_budget_is_less_noisy(budget):
    random = np.random.default_rng(int(10 * budget))
    allocator, noises = allocator_of(random.integers(10**5, 10**6, 4)), noises_of(random, 4)

    def noise(recipe):
        return sum(row[PALETTES.index(bits), 0] for row, bits in zip(noises, recipe, strict=True) if bits < 16)

    every = [recipe for recipe in product((*PALETTES, 16), repeat=4) if allocator.average(recipe) <= budget]
    assert allocator.mixed(noises, budget) == min(every, key=noise)


def test_many_layers_use_the_budget_and_no_more():
    random = np.random.default_rng(0)
    allocator = allocator_of(10 ** random.uniform(2, 7, 150))
    assert 3.98 < allocator.average(allocator.mixed(noises_of(random, 150, outputs=2), 4)) <= 4


def test_large_palettes_do_not_make_a_small_model_larger():
    allocator = allocator_of([1024] * 3)
    noises = np.array([1, 1e-9, 1e-9])[:, None, None] * 4.0 ** -np.array(PALETTES)[:, None]
    recipe = allocator.mixed(noises, 4)
    assert recipe[0] > 4 and allocator.size(recipe) <= 1.01 * allocator.size(allocator.uniform(4))
