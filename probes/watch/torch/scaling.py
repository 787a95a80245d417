"""Watch a gradient scaler: weights that it cannot unscale, and gradients that are clipped while they are scaled."""

from __future__ import annotations

import inspect
import math
import sys
from types import FrameType
from typing import Any, Callable

import torch

from probes.api.faults import Fault, SourceLine
from probes.watch.program import Program
from probes.watch.torch.steps import Steps, weights_with_gradients
from probes.watch.torch.watcher import ProgramWatcher


def _allows_for_the_scale(caller: FrameType, threshold: float, scale: float) -> bool:
    """The code that clips asks the scaler for its scale, and the threshold is of that order."""
    return ("get_scale" in caller.f_code.co_names and threshold >= scale / 1000) or threshold >= scale


class Scaling:
    def __init__(self, program: Program, watcher: ProgramWatcher, steps: Steps) -> None:
        self._program, self._watcher, self._steps = program, watcher, steps
        self._scaler: Any = None
        #: Since the last backward pass: each clipping, by the ids of its weights, and the weights that were unscaled.
        self._clipped: list[tuple[set[int], Fault]] = []
        self._unscaled: set[int] = set()
        self._faulty_lines: set[tuple[SourceLine, ...]] = set()
        steps.on_backward += [self._clipped.clear, self._unscaled.clear]

    def scale(self, scale: Callable[..., Any], scaler: Any, /, outputs: Any) -> Any:
        if not scaler.is_enabled():
            return scale(scaler, outputs)
        self._scaler, self._watcher.non_finite.is_scaled = scaler, True
        self._steps.judge_loss(outputs)
        return self._program.unwatched(scale, scaler, outputs)

    def unscale(
        self,
        unscale: Callable[..., Any],
        scaler: Any,
        /,
        optimizer: Any,
        inv_scale: Any,
        found_inf: Any,
        allow_fp16: bool,
    ) -> Any:
        weights = weights_with_gradients(optimizer)
        self._unscaled.update(map(id, weights))
        for clipped, fault in self._clipped:
            if not clipped.isdisjoint(map(id, weights)):
                self._faulty_lines.add(fault.where)
                self._watcher.notes.keep(fault)
        if not allow_fp16:
            self._watcher.training.check_scaler(weights)
        self._steps.scaled_optimizers.add(optimizer)
        self._steps.judge_gradients(optimizer)
        return unscale(scaler, optimizer, inv_scale, found_inf, True)

    def clip(self, clip: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """It is a fault once those gradients are unscaled. From then on, that line's threshold is scaled too."""
        if self._scaler is None:
            return clip(*args, **kwargs)
        given = inspect.signature(clip).bind(*args, **kwargs)
        (weights_name, weights), (threshold_name, threshold) = list(given.arguments.items())[:2]
        given.arguments[weights_name] = weights = [weights] if torch.is_tensor(weights) else list(weights)
        ids = {id(weight) for weight in weights if weight.grad is not None} - self._unscaled
        scale = self._program.unwatched(self._scaler.get_scale) if ids else 1
        if scale == 1 or math.isinf(threshold) or _allows_for_the_scale(sys._getframe(2), threshold, scale):
            return clip(*given.args, **given.kwargs)
        message = f"they are scaled by {scale:g}, so a threshold of {threshold:g} acts as {threshold / scale:.2g}"
        fault = self._watcher.notes.here("clipped-while-scaled", clip.__name__, message)
        self._clipped.append((ids, fault))
        if fault.where not in self._faulty_lines:
            return clip(*given.args, **given.kwargs)
        given.arguments[threshold_name] = threshold * scale
        norm = clip(*given.args, **given.kwargs)
        return None if norm is None else norm / scale
