"""Trace a model for a converter, and find in the trace which modules use an op."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from probes.api.errors import stage
from probes.backends.torch import torchscript
from probes.backends.torch.adapter import ModuleAdapter, module_path
from probes.runtime import npz


@contextmanager
def unfused_attention() -> Iterator[None]:
    """With no gradients, torch's attention layers take fused ops that no converter knows."""
    with ExitStack() as undo:
        if switch := getattr(torch.backends, "mha", None):
            undo.callback(switch.set_fastpath_enabled, switch.get_fastpath_enabled())
            switch.set_fastpath_enabled(False)
        yield


def trace(adapter: ModuleAdapter, call: str) -> Any:
    examples = adapter.tensors(npz.load(call))
    with stage("convert"), torch.no_grad(), unfused_attention():
        return torchscript.trace(adapter.module, examples)


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _uses(traced: Any) -> list[tuple[str, str]]:
    graph = traced.inlined_graph  # its nodes live only while it does
    return [(node.kind(), node.scopeName().rpartition("__module.")[2]) for node in _nodes(graph)]


def kinds(traced: Any) -> list[str]:
    return list(dict.fromkeys(kind for kind, _ in _uses(traced)))


def places(traced: Any, wanted: Iterable[str]) -> list[tuple[str, str]]:
    """The module path and the op, for each use of these ops."""
    names = set(wanted)
    return list(dict.fromkeys((module_path(scope), kind) for kind, scope in _uses(traced) if kind in names))
