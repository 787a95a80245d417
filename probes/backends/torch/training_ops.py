"""Run an op as training does: with its gradients, perhaps under autocast or compiled."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np
import torch

from probes.api.backend import Execution
from probes.api.errors import BackendError, message_of, stage
from probes.api.outcome import Status
from probes.backends.torch.expression import function_of, tensors_of
from probes.backends.torch.ops import has_tfloat32, sent_to_cpu, to_numpy
from probes.case import Case
from probes.modes import AUTOCAST, COMPILE


def _autocast(device: str, dtype: str) -> Any:
    """Where torch has none for this dtype, it only warns, and goes on without."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return torch.autocast(device, getattr(torch, dtype))


@contextmanager
def _compiling() -> Iterator[None]:
    """No op is to blame for a machine that cannot compile."""
    try:
        yield
    except BackendError as error:
        if any(sign in error.message for sign in ("InvalidCxxCompiler", "TritonMissing", "Python.h")):
            raise BackendError(Status.UNAVAILABLE, "build", error.message, transient=True) from None
        raise


class TrainedOp:
    """Under autocast the feeds are in 16 bits, as an earlier layer leaves them, and the weights in float32."""

    def __init__(self, case: Case, device: str) -> None:
        self._case, self._device = case, device
        self._execution = Execution(tfloat32=has_tfloat32(device))
        with stage("build"):
            self._function, self._tensors = function_of(case), tensors_of(case, device)
            self._context = _autocast(device, case.dtype) if case.mode == AUTOCAST else nullcontext()
            for name in case.differentiated:
                self._tensors[name].requires_grad_()

    def _compiled(self) -> Any:
        """At a graph break torch runs the op eagerly, and says nothing unless it is asked for one graph."""
        dynamo = import_module("torch._dynamo")
        dynamo.reset()
        try:
            return torch.compile(self._function, fullgraph=True)(**self._tensors)
        except dynamo.exc.TorchDynamoException:  # if the op cannot be compiled at all, the second try says so
            dynamo.reset()
            self._execution = self._execution._replace(is_eager=True)
            return torch.compile(self._function)(**self._tensors)

    def _forward(self) -> list[torch.Tensor]:
        with stage("run"), self._context:
            result = self._compiled() if self._case.mode == COMPILE else self._function(**self._tensors)
            return [result] if isinstance(result, torch.Tensor) else list(result)

    def _gradients(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        leaves = [self._tensors[name] for name in self._case.differentiated]
        try:
            weighted = (
                (outputs[position] * outputs[position].new_tensor(weights)).sum()
                for position, weights in self._case.cotangents.items()
            )
            found = torch.autograd.grad(sum(weighted), leaves, allow_unused=True)
        except Exception as error:
            raise BackendError(Status.UNSUPPORTED, "run", f"in the backward pass: {message_of(error)}") from error
        return [torch.zeros_like(leaf) if gradient is None else gradient for leaf, gradient in zip(leaves, found)]

    def run(self) -> list[np.ndarray]:
        with _compiling(), sent_to_cpu(self._device) as ops:
            outputs = self._forward()
            sizes, expected = [output.numel() for output in outputs], [one.size for one in self._case.outputs]
            # Outputs of other sizes are wrong, and the comparison says how.
            gradients = self._gradients(outputs) if self._case.differentiated and sizes == expected else []
        self._execution = self._execution._replace(on_cpu=bool(ops))
        with stage("run"):
            return [to_numpy(tensor) for tensor in (*outputs, *gradients)]

    def executed(self) -> Execution:
        return self._execution
