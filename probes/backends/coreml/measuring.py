"""Measure what palettes would do to a package, by replaying it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable

import numpy as np
import torch

from probes.api.backend import path_of
from probes.api.models import ModelSpec, RunnerConfig
from probes.api.trials import Fidelity, Sample
from probes.backends.coreml import naming, palettes, program
from probes.backends.coreml.recipes import Layer, Profile
from probes.backends.coreml.replay import Replay
from probes.backends.torch import loaders
from probes.reference.layers import softmax
from probes.runtime import fidelity, noise_floor, npz

#: The softer odds let more classes count, so that a few inputs rank the layers as many would.
_TEMPERATURE = 2.0
_MOST_THREADS = 6


@contextmanager
def _side_by_side() -> Iterator[Callable[[Any, Sequence[Any]], Iterator[Any]]]:
    """A ``map`` with one thread for each item. No sum then depends on the threads, and a busy core stalls no other."""
    threads = torch.get_num_threads()
    width = min(threads, _MOST_THREADS)

    def mapped(function: Any, items: Sequence[Any]) -> Iterator[Any]:
        for first in range(0, len(items), width):
            yield from pool.map(function, items[first : first + width])

    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(width, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            yield mapped
    finally:
        torch.set_num_threads(threads)


def profile(config: RunnerConfig, original: ModelSpec, samples: Sequence[Sample]) -> Profile:
    replay = Replay(config)
    opened, work = replay.program, []

    def watch(op: Any, values: program.Values) -> None:
        work.append(opened.work(op, values))

    with _side_by_side():
        for sample in samples:
            opened.run(replay.arrays(npz.load(sample.inputs)), watch=watch)
    weights = opened.weights
    names = naming.names(loaders.load(original).module, {key: weight.values for key, weight in weights.items()})
    layers = [Layer(key, names[key], weight.values.size, weight.bits) for key, weight in weights.items()]
    return Profile(layers, sum(work) // len(samples))


def fidelity_with(
    config: RunnerConfig, samples: Sequence[Sample], logits: Sequence[str], bits: Mapping[str, int]
) -> Fidelity:
    path = path_of(config.model)
    replay = Replay(config, {name: torch.from_numpy(palettes.rounded(path, name, size)) for name, size in bits.items()})

    def run(sample: Sample) -> fidelity.Comparison:
        return noise_floor.against_original(sample, replay(npz.load(sample.inputs)))

    with _side_by_side() as mapped:
        return fidelity.measure(mapped(run, samples), logits)


def _noise(feeds: Mapping[str, np.ndarray], name: str, is_logits: bool, true: np.ndarray, other: np.ndarray) -> float:
    """As a share of the signal. Odds saturate, and their errors do not add up, so logits get a form that does."""
    if is_logits and true.ndim and true.shape[-1] > 1:
        odds, shift = softmax(true.astype(np.float64) / _TEMPERATURE), np.nan_to_num(other - true, nan=0.0)
        true = np.sqrt(odds)
        other = true * (1 + shift - (odds * shift).sum(-1, keepdims=True))
        true, other, name = (true.ravel(), other.ravel(), "") if true.ndim < 3 else (true, other, "")
    name = "" if name == "logits" else name
    return 10 ** (-fidelity.measure([(feeds, {name: true}, {name: other})]).snr_db / 10)


def sensitivity(
    config: RunnerConfig, samples: Sequence[Sample], logits: Sequence[str], layers: Sequence[str], sizes: Sequence[int]
) -> list[list[list[float]]]:
    """Only the steps after a layer run again for it."""
    path, names, replay = path_of(config.model), config.outputs, Replay(config)
    opened, given = replay.program, [npz.load(sample.inputs) for sample in samples]

    def finished(state: program.Values) -> list[np.ndarray]:
        return opened.outputs(opened.advance(state, at))

    def noises(layer: str, weight: palettes.Weight, bits: int) -> list[float]:
        changed = {layer: torch.from_numpy(palettes.rounded(path, layer, bits, weight))}
        found = [
            [_noise(feeds, name, name in ("logits", *logits), *pair) for name, *pair in zip(names, own, others)]
            for feeds, own, others in zip(given, true, (finished({**state, **changed}) for state in states))
        ]
        return list(np.mean(found, axis=0).tolist())

    states, at, rows = [opened.start(replay.arrays(feeds)) for feeds in given], 0, []
    with _side_by_side() as mapped:
        true = list(mapped(finished, states))
        for layer in layers:
            states = list(mapped(partial(opened.advance, first=at, last=opened.first_read[layer]), states))
            at = opened.first_read[layer]
            rows.append(list(mapped(partial(noises, layer, palettes.weight_of(path, layer)), sizes)))
    return rows
