"""What is left of TorchScript. From 2.16 on, ``torch.jit`` no longer offers to trace, script, save or load."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from probes.api.errors import BackendError
from probes.api.outcome import Status

_PRIVATE_HOMES = {"trace": "_trace", "load": "_serialization"}


def is_offered() -> bool:
    """Only then may a result, or code that is shown to the user, rest on it."""
    return hasattr(torch.jit, "trace")


def _left(name: str) -> Any:
    return getattr(torch.jit, name, None) or getattr(getattr(torch.jit, _PRIVATE_HOMES[name], None), name, None)


def can_trace() -> bool:
    """The tracer stays inside torch as long as the ONNX exporter that is built on it."""
    return _left("trace") is not None


def absence() -> BackendError:
    return BackendError(Status.SKIPPED, "convert", f"torch {torch.__version__} has no TorchScript")


def trace(module: torch.nn.Module, examples: Sequence[torch.Tensor]) -> Any:
    if not can_trace():
        raise absence()
    return _left("trace")(module, tuple(examples), check_trace=False)


def loader() -> Any:
    if (load := _left("load")) is None:
        raise BackendError(Status.UNSUPPORTED, "load", f"{absence().message}. Export the model with torch.export")
    return load
