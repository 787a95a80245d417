"""Follow a training loop through its backward passes and its optimizers' steps, and end it after enough of them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Callable
from weakref import WeakSet

import torch
from torch.utils.weak import WeakIdKeyDictionary

from probes.api.faults import Fault
from probes.backends.torch.float32_reference import has_values, is_finite
from probes.backends.torch.retry import tensors_in
from probes.backends.torch.training import Step
from probes.watch import events
from probes.watch.program import Program
from probes.watch.torch import modes
from probes.watch.torch.master_weights import MasterWeights
from probes.watch.torch.watcher import ProgramWatcher

#: Each of the first steps is reported, and then one a second.
_FIRST_STEPS = 20


def weights_with_gradients(optimizer: Any) -> list[torch.Tensor]:
    """Those that have a gradient."""
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]


class Steps:
    def __init__(self, program: Program, watcher: ProgramWatcher) -> None:
        self._program, self._watcher = program, watcher
        #: By optimizer: its steps, and its master weights or else None.
        self._taken, self._masters = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.scaled_optimizers: WeakSet[Any] = WeakSet()
        self._unstepped: WeakSet[Any] = WeakSet()
        self._stepping: list[Any] = []
        #: The most steps that one optimizer has taken, and when that was last told.
        self._most, self._emitted_at = 0, 0.0
        #: All that follows from a loss or from weights that are not finite has been told with those.
        self._loss_is_faulty = self._weights_are_faulty = False
        self.on_backward: list[Callable[[], None]] = []

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            with self._program.paused():
                yield
        except Exception as error:
            self._watcher.note_own_failure(error)

    @property
    def _judges_values(self) -> bool:
        return not (self._program.config.fix or self._weights_are_faulty)

    def judge_loss(self, loss: Any) -> None:
        if self._judges_values:
            with self.guarded():
                scalars = [tensor.detach() for tensor in tensors_in(loss) if tensor.numel() == 1]
                self._loss_is_faulty |= self._watcher.non_finite.has_fault(scalars, "losses")

    def judge_gradients(self, optimizer: Any) -> None:
        """Those that are at fault are zeroed, so that the next step shows its own faults."""
        if not self._judges_values:
            return
        with self.guarded():
            gradients = [weight.grad for weight in weights_with_gradients(optimizer)]
            if self._loss_is_faulty or self._watcher.non_finite.has_fault(gradients, "gradients"):
                for gradient in filter(has_values, gradients):
                    gradient.nan_to_num_(0, 0, 0)
            else:
                self._watcher.training.check_gradients(gradients)

    def _judge_weights(self, optimizer: Any) -> None:
        with self.guarded():
            odd = [weight for weight in weights_with_gradients(optimizer) if not is_finite(weight.detach())]
            if faulty := [weight for weight in odd if (weight.isnan() | weight.isposinf()).any()]:
                message = f"its step leaves NaN or infinity in {len(faulty)} of its weight tensors"
                if not self._loss_is_faulty:
                    self._watcher.notes.note("not-finite", type(optimizer).__name__, message, values=faulty)
                self._weights_are_faulty = True

    def _stop_if(self, steps: int) -> None:
        if self._program.config.steps and steps >= self._program.config.steps:
            for optimizer in self._unstepped:
                why = f"It has one more {type(optimizer).__name__}, which had taken no step. More --steps may reach it."
                self._program.emit(events.FaultFound(Fault("not-examined", why)))
            self._program.stop()

    def add_optimizer(self, initialize: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(optimizer, *args, **kwargs)
        self._unstepped.add(optimizer)

    def emit_progress(self) -> None:
        if self._most:
            self._emitted_at = time.monotonic()
            self._program.emit(events.Stepped(self._most))

    @contextmanager
    def backward(self, loss: Any) -> Iterator[None]:
        """The program is stopped only when it would train on, so that what follows its last step is watched."""
        if loss is not None:
            if not self._stepping:
                self._stop_if(min(self._taken.values(), default=0))
            for action in self.on_backward:
                action()
            if not self._watcher.non_finite.is_scaled:
                self.judge_loss(loss)
        rescues = self._program.config.fix and self._watcher.backward_may_lack_kernels()
        with modes.pushed(modes.ProgramOps(self._watcher.rescuer.run)) if rescues else nullcontext():
            yield

    def _masters_for(self, optimizer: Any, step: Step) -> MasterWeights | None:
        if optimizer not in self._masters:
            self._masters[optimizer] = None
            groups = [
                {
                    **group,
                    "params": [one for one in group["params"] if one.dtype == torch.float16 and one.requires_grad],
                }
                for group in optimizer.param_groups
            ]
            with self._program.paused(), suppress(Exception):  # what cannot be tried is judged by its real step
                if self._watcher.training.epsilon_vanishes(optimizer, step, groups):
                    self._masters[optimizer] = MasterWeights()
        return self._masters.get(optimizer)

    def _before_update(self, optimizer: Any) -> None:
        """A scaler's own optimizers were judged when they were unscaled. It excuses no other."""
        if optimizer not in self.scaled_optimizers:
            non_finite = self._watcher.non_finite
            before, non_finite.is_scaled = non_finite.is_scaled, False
            self.judge_gradients(optimizer)
            non_finite.is_scaled = before
        self._watcher.thread.in_step = True

    def _run(self, step: Step, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        masters = self._masters_for(optimizer, step)
        closure: Any = kwargs.get("closure") or next(iter(args), None)

        def watched_closure() -> Any:
            self._watcher.thread.in_step = False
            loss = closure()
            self._before_update(optimizer)
            return loss

        if not callable(closure):
            self._before_update(optimizer)
        else:
            given = watched_closure
            if masters:  # it must see the real weights
                with torch.enable_grad():
                    loss = watched_closure()
                given = lambda: loss  # noqa: E731
            args, kwargs = ((given, *args[1:]), kwargs) if args else (args, {**kwargs, "closure": given})
        with ExitStack() as undo:
            if masters:
                undo.enter_context(masters.stepped_by(optimizer))
            return step(optimizer, *args, **kwargs)

    def step(self, step: Step, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(optimizer is one for one in self._stepping):  # a subclass calls its base's step
            return step(optimizer, *args, **kwargs)
        self._unstepped.discard(optimizer)
        self._stop_if(self._taken.get(optimizer, 0))
        self._stepping.append(optimizer)
        try:
            result = self._run(step, optimizer, args, kwargs)
        finally:
            self._stepping.remove(optimizer)
            self._watcher.thread.in_step = False
        if self._judges_values:
            self._judge_weights(optimizer)
        self._loss_is_faulty = False
        self._taken[optimizer] = self._taken.get(optimizer, 0) + 1
        self._most = max(self._most, self._taken[optimizer])
        if self._most <= _FIRST_STEPS or time.monotonic() > self._emitted_at + 1:
            self.emit_progress()
        return result
