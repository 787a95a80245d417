"""Jobs that measure a package by replaying it. A package is its ``path`` and the names of its ``inputs`` and ``outputs``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch

from probes.backends.coreml import naming, palettes, program
from probes.backends.torch import sources
from probes.models import calls, fidelity, race
from probes.reference.layers import softmax

_HALF, _LARGEST_HALF = import_module("coremltools.converters.mil.mil.types").fp16, 65504.0
#: The softer odds let more classes count, so that a few inputs rank the layers as many would.
_TEMPERATURE = 2.0


def _arrays(package: Mapping[str, Any], feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return [feeds[name] for name in package["inputs"]]


def describe(package: dict[str, Any], source: dict[str, Any], inputs: Sequence[str]) -> dict[str, Any]:
    """Its ``layers``, the mean ``work`` of these calls, and the ops whose results ``overflow`` float16 on them."""
    opened, work, overflows = program.opened(package["path"]), [], {}

    def watch(op: Any, values: program.Values) -> None:
        work.append(opened.work(op, values))
        for result in (values[output.name] for output in op.outputs if output.dtype == _HALF):
            if result.numel() and result.nan_to_num(0, 0, 0).abs().max() > _LARGEST_HALF:
                overflows[f"{op.name} ({op.op_type})"] = None

    for call in inputs:
        opened.run(_arrays(package, calls.load(call)), watch=watch)
    weights = opened.weights
    names = naming.names(sources.load(source).module, {key: weight.values for key, weight in weights.items()})
    layers = [(key, names[key], weight.values.size, weight.bits) for key, weight in weights.items()]
    return {"layers": layers, "work": sum(work) // len(inputs), "overflow": list(overflows)}


def judge(
    package: dict[str, Any], pairs: Sequence[Sequence[str]], logits: Sequence[str], recipe: Mapping[str, int]
) -> fidelity.Fidelity:
    """Against the original, with the weights that the recipe would store."""
    path = package["path"]
    opened = program.opened(path)
    weights = {name: torch.from_numpy(palettes.rounded(path, name, bits)) for name, bits in recipe.items()}

    def runs() -> Iterator[tuple[Any, Any, Any]]:
        for call, expected in pairs:
            feeds = calls.load(call)
            results = opened.run(_arrays(package, feeds), weights)
            yield feeds, calls.load(expected), dict(zip(package["outputs"], results))

    return fidelity.measure(runs(), logits)


def _noise(feeds: Mapping[str, np.ndarray], name: str, true: np.ndarray, other: np.ndarray, is_logits: bool) -> float:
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
    states, at = [opened.start(_arrays(package, feeds)) for feeds in given], 0
    found, true = np.zeros((len(layers), len(sizes), len(names))), []
    for row, layer in zip(found, layers):
        states, at = [opened.advance(state, at, opened.first_read[layer]) for state in states], opened.first_read[layer]
        true = true or [opened.outputs(opened.advance(state, at)) for state in states]
        weight = palettes.weight_of(path, layer)
        for noises, bits in zip(row, sizes):
            changed = {layer: torch.from_numpy(palettes.rounded(path, layer, bits, weight))}
            for feeds, state, expected in zip(given, states, true):
                results = zip(names, expected, opened.outputs(opened.advance({**state, **changed}, at)))
                noises += [_noise(feeds, name, *pair, name in ("logits", *logits)) for name, *pair in results]
    return list((found / len(given)).tolist())


def forget() -> None:
    program.opened.cache_clear()
    race.close()
