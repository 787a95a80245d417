"""Watch torch's ops as they run: the one watcher under ``preflight``, ``check`` and ``doctor run``."""

from __future__ import annotations

from typing import Any

import torch

from probes.backends.torch.non_finite import NonFinite
from probes.backends.torch.notes import Notes
from probes.backends.torch.rescue import Rescuer
from probes.backends.torch.retry import name_of
from probes.backends.torch.training import Training

#: Their results hold whatever the memory held.
_UNFILLED = ("empty", "resize", "set_")


def computes_values(op: Any) -> bool:
    """Outside ``aten`` are the collectives, whose results come later."""
    return op.namespace == "aten" and not op.is_view and not any(map(name_of(op).__contains__, _UNFILLED))


class Watcher:
    """``call`` is the handler of a function mode, and ``op`` that of a dispatch mode."""

    def __init__(self, notes: Notes, rescuer: Rescuer, strict: bool) -> None:
        self.notes, self.rescuer = notes, rescuer
        self.non_finite, self.training = NonFinite(notes, rescuer.wide_values, strict), Training(notes)

    def _autocast_device(self) -> str:
        """The kind of device that autocast is on for, if it is on."""
        return "cuda" if torch.is_autocast_enabled() else "cpu" if torch.is_autocast_cpu_enabled() else ""

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        if getattr(function, "__name__", "") == "binary_cross_entropy" and (device := self._autocast_device()):
            self.training.note_refused_loss(device, args[0].is_cuda)
            if args[0].is_cuda:
                with torch.autocast("cuda", enabled=False):
                    return function(args[0].float(), args[1].float(), *args[2:], **kwargs)
        return self.rescuer.retrier.following(function, args, kwargs, self.rescuer.call(function, args, kwargs))

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        running, tracker = self.notes.running, self.notes.tracker
        before, running.function = running.function, name_of(function)
        try:
            if not torch.is_grad_enabled() or getattr(function, "__name__", "") == "__get__":
                return self._run(function, args, kwargs)
            tracker.claim((args, kwargs))
            result = self._run(function, args, kwargs)
            tracker.claim(args[:1] if result is None else result)
            return result
        finally:
            running.function = before

    def _looked_at(self, op: Any, args: Any, kwargs: Any, result: Any, before: dict[int, torch.Tensor]) -> Any:
        if torch._C._current_autograd_node() is not None:
            self.training.after_backward_op(op, args, kwargs, result)
        return self.non_finite.after(op, args, kwargs, result, before)

    def op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if torch._C._current_autograd_node() is None or torch.is_grad_enabled():
            self.notes.tracker.arrive()
        if not computes_values(op):
            return self.rescuer.run(op, args, kwargs)
        before = self.non_finite.before(op, args, kwargs)
        return self._looked_at(op, args, kwargs, self.rescuer.run(op, args, kwargs), before)
