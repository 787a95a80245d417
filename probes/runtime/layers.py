"""The groups of layers that quantizing harms most, found from a graph's structure alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from probes.api.recipes import Layers

MATMUL, CONVOLUTION, EMBEDDING = "matmul", "convolution", "embedding"


class Node(NamedTuple):
    name: str
    #: One of the three above, or empty.
    role: str
    #: Of its constant weight, if it has one. A product's is from inputs to outputs.
    shape: Sequence[int]
    reads: Sequence[str]
    gives: Sequence[str]


def groups(nodes: Sequence[Node]) -> Layers:
    """The nodes come in the order in which they run."""
    weighted = [node for node in nodes if node.role and len(node.shape) > 1]
    names = {node.name for node in weighted if node.role != EMBEDDING}
    matmuls = [node for node in weighted if node.role == MATMUL]
    feeding: set[str] = set()
    for node in reversed(nodes):
        if node.name in names or not feeding.isdisjoint(node.gives):
            feeding.update(node.reads)
    return Layers(
        all=[node.name for node in weighted],
        embeddings=[node.name for node in weighted if node.role == EMBEDDING],
        heads=[node.name for node in weighted if node.name in names and feeding.isdisjoint(node.gives)],
        vocabularies=[node.name for node in matmuls if node.shape[-1] > 8 * node.shape[-2]],
        matmuls=[node.name for node in matmuls],
        convolutions=[node.name for node in weighted if node.role == CONVOLUTION],
        down_projections=[node.name for node in matmuls if node.shape[-2] >= 2 * node.shape[-1]],
    )
