"""Versions of a quantizer that keep more and more layers in float."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from doctor.wording import count, listed
from probes.api.recipes import Layers, Quantizer


def _ladder(layers: Layers) -> Iterator[tuple[list[str], list[str]]]:
    """What to call the kept layers, and their names."""
    yield [], []
    ends = [name for name, group in (("the embeddings", layers.embeddings), ("the head", layers.heads)) if group]
    words, keep = ends, [*layers.embeddings, *layers.heads]
    # Beside many convolutions or feed-forward blocks, a small head is not worth a try of its own.
    if layers.vocabularies or (len(layers.convolutions) < 2 and not layers.down_projections):
        yield words, keep
    for number in sorted({ceil(len(layers.convolutions) / part) for part in (12, 5, 2)} - {0}):
        words = [*ends, f"the first {count(number, 'convolution')}"]
        keep = [*layers.embeddings, *layers.heads, *layers.convolutions[:number]]
        yield words, keep
    if layers.down_projections:
        words, keep = [*words, "the feed-forward outputs"], [*keep, *layers.down_projections]
        yield words, keep
    products = [name for name in layers.matmuls if name not in keep]
    for number in sorted({len(products) // 3, 2 * len(products) // 3} - {0}):
        yield [*words, f"the last {count(number, 'other product')}"], [*keep, *products[-number:]]


def refinements(quantizer: Quantizer, layers: Layers) -> Iterator[Quantizer]:
    """The first keeps nothing, and each later one gives up some speed for fidelity. None keeps everything."""
    seen = [set(layers.all)]
    for words, keep in _ladder(layers):
        if set(keep) not in seen:
            seen.append(set(keep))
            yield replace(quantizer, keep=tuple(keep), keep_description=listed(words) if words else "")
