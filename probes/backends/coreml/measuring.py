"""Jobs that measure a package by replaying it. A package is its ``path``, and its ``inputs`` and ``outputs``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, Callable

import numpy as np
import torch

from probes.backends.coreml import naming, palettes, program
from probes.backends.torch import sources
from probes.models import calls, fidelity, race
from probes.reference.layers import softmax

_HALF, _LARGEST_HALF = import_module("coremltools.converters.mil.mil.types").fp16, 65504.0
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


def _arrays(package: Mapping[str, Any], feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return [feeds[name] for name in package["inputs"]]


def describe(package: dict[str, Any], source: dict[str, Any], inputs: Sequence[str]) -> dict[str, Any]:
    """Its ``layers``, the mean ``work`` of these calls, and the ops whose results ``overflow`` float16 on them."""
    opened, work, overflows = program.opened(package["path"]), [], []

    def watch(op: Any, values: program.Values) -> None:
        work.append(opened.work(op, values))
        for result in (values[output.name] for output in op.outputs if output.dtype == _HALF):
            if result.numel() and result.nan_to_num(0, 0, 0).abs().max() > _LARGEST_HALF:
                overflows.append(f"{op.name} ({op.op_type})")

    with _side_by_side():
        for call in inputs:
            opened.run(_arrays(package, calls.load(call)), watch=watch)
    weights = opened.weights
    names = naming.names(sources.load(source).module, {key: weight.values for key, weight in weights.items()})
    layers = [(key, names[key], weight.values.size, weight.bits) for key, weight in weights.items()]
    return {"layers": layers, "work": sum(work) // len(inputs), "overflow": list(dict.fromkeys(overflows))}


def judge(
    package: dict[str, Any], pairs: Sequence[Sequence[str]], logits: Sequence[str], recipe: Mapping[str, int]
) -> fidelity.Fidelity:
    """Against the original, with the weights that the recipe would store."""
    path = package["path"]
    opened = program.opened(path)
    weights = {name: torch.from_numpy(palettes.rounded(path, name, bits)) for name, bits in recipe.items()}

    def run(pair: Sequence[str]) -> tuple[Any, Any, Any]:
        feeds, expected = map(calls.load, pair)
        return feeds, expected, dict(zip(package["outputs"], opened.run(_arrays(package, feeds), weights)))

    with _side_by_side() as mapped:
        return fidelity.measure(mapped(run, pairs), logits)


def _noise(feeds: Mapping[str, np.ndarray], name: str, is_logits: bool, true: np.ndarray, other: np.ndarray) -> float:
    """As a share of the signal. Odds saturate, and their errors do not add up, so logits get a form that does."""
    if is_logits and true.ndim and true.shape[-1] > 1:
        odds, shift = softmax(true.astype(np.float64) / _TEMPERATURE), np.nan_to_num(other - true, nan=0.0)
        true = np.sqrt(odds)
        other = true * (1 + shift - (odds * shift).sum(-1, keepdims=True))
        true, other, name = (true.ravel(), other.ravel(), "") if true.ndim < 3 else (true, other, "")
    name = "" if name == "logits" else name
    return 10 ** (-fidelity.measure([(feeds, {name: true}, {name: other})]).snr_db / 10)


def sense(
    package: dict[str, Any], layers: Sequence[str], sizes: Sequence[int], inputs: Sequence[str], logits: Sequence[str]
) -> list[list[list[float]]]:
    """By layer, size and output: the noise when that layer alone has a palette. Only the later steps run again."""
    path, names = package["path"], package["outputs"]
    opened, given = program.opened(path), [calls.load(call) for call in inputs]

    def finished(state: program.Values) -> list[np.ndarray]:
        return opened.outputs(opened.advance(state, at))

    def noises(layer: str, weight: palettes.Weight, bits: int) -> list[float]:
        changed = {layer: torch.from_numpy(palettes.rounded(path, layer, bits, weight))}
        found = [
            [_noise(feeds, name, name in ("logits", *logits), *pair) for name, *pair in zip(names, own, others)]
            for feeds, own, others in zip(given, true, (finished({**state, **changed}) for state in states))
        ]
        return list(np.mean(found, axis=0).tolist())

    states, at, rows = [opened.start(_arrays(package, feeds)) for feeds in given], 0, []
    with _side_by_side() as mapped:
        true = list(mapped(finished, states))
        for layer in layers:
            states = list(mapped(partial(opened.advance, first=at, last=opened.first_read[layer]), states))
            at = opened.first_read[layer]
            rows.append(list(mapped(partial(noises, layer, palettes.weight_of(path, layer)), sizes)))
    return rows


def forget() -> None:
    program.opened.cache_clear()
    race.close()
