"""The faults of training in 16 bits that raise nothing: an epsilon that vanishes, and gradients that underflow."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Callable

import torch

from probes import dtypes
from probes.api.faults import Fault, FaultKind
from probes.backends.torch import retry
from probes.backends.torch.fallback_mode import fallback_mode
from probes.backends.torch.float32_reference import has_values, is_finite
from probes.backends.torch.non_finite import is_random
from probes.backends.torch.notes import Notes
from probes.backends.torch.retry import REFUSALS, name_of, tensors_in

#: An optimizer's ``step``, unbound.
Step = Callable[..., Any]
#: Gradients that every large model has: an unused row, and one whose square float16 rounds to zero.
_SMALL_GRADIENTS = (0.0, 1e-4)


def _survives_a_step(optimizer: Any, step: Step, group: dict[str, Any], dtype: torch.dtype) -> bool:
    """A twin of the optimizer steps a copy of the group's smallest weight. The real one is not touched."""
    smallest = min(group["params"], key=lambda one: one.numel())
    twin = object.__new__(type(optimizer))
    for gradient in _SMALL_GRADIENTS:
        weight = torch.ones_like(smallest, dtype=dtype, requires_grad=True)
        weight.grad = torch.full_like(weight, gradient)
        state = {
            name: value.to(dtype, copy=True) if name != "step" and torch.is_tensor(value) else copy.deepcopy(value)
            for name, value in optimizer.state.get(smallest, {}).items()
        }
        vars(twin).update(vars(optimizer), state=defaultdict(dict, {weight: state}))
        twin.param_groups = [{**group, "params": [weight]}]
        twin._optimizer_step_pre_hooks, twin._optimizer_step_post_hooks = {}, {}
        with torch.random.fork_rng([]), fallback_mode(lambda *_: None):
            step(twin)
        if not is_finite(weight.detach()):
            return False
    return True


def _is_zero(tensor: torch.Tensor) -> bool:
    return has_values(tensor) and not bool(tensor.any())


class Training:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        #: The first op of this backward pass whose whole result float16 rounded to zero.
        self._underflow: Fault | None = None

    def epsilon_vanishes(self, optimizer: Any, step: Step, groups: Sequence[dict[str, Any]]) -> bool:
        """``groups`` hold its float16 weights. Raises if the optimizer cannot be tried on gradients alone."""
        groups = [group for group in groups if "eps" in group and group["params"]]
        if groups and any(isinstance(member, torch.optim.Optimizer) for member in vars(optimizer).values()):
            raise TypeError("it steps another optimizer, which is the one to check")
        for group in groups:
            narrow, wide = (_survives_a_step(optimizer, step, group, one) for one in (torch.float16, torch.float32))
            if wide and not narrow:
                message = f"with eps={group['eps']}, one step on small gradients makes a float16 weight NaN"
                fault = self._notes.here("epsilon-vanishes", type(optimizer).__name__, message, "float32")
                self._notes.keep(fault._replace(dtype="float16"))
                return True
        return False

    def check_scaler(self, weights: Sequence[torch.Tensor]) -> None:
        """``weights`` are those whose gradients a scaler is to unscale."""
        for dtype in {weight.dtype for weight in weights} & set(retry.HALVES):
            number = sum(weight.dtype == dtype for weight in weights)
            message = f"{number} of the {len(weights)} trained weights are {dtypes.canonical(dtype)}"
            fault = self._notes.here("scaler-with-float16", "GradScaler", message)
            fault = fault if dtype == torch.float16 else fault._replace(kind="scaler-with-bfloat16")
            self._notes.keep(fault._replace(dtype=dtypes.canonical(dtype)))

    def note_refused_loss(self, device: str, ran_wider: bool) -> None:
        """For ``binary_cross_entropy`` under autocast for that kind of device."""
        message = "CUDA's autocast refuses it, since its gradient can be too large for float16"
        kind: FaultKind = "autocast-refuses" if device == "cuda" else "autocast-refuses-elsewhere"
        self._notes.note(kind, "BCELoss", message, "float32" if ran_wider else "")

    def after_backward_op(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        zeros = [one.dtype == torch.float16 and _is_zero(one) for one in tensors_in(result)]
        if self._underflow or not any(zeros) or op._schema.is_mutable or is_random(op):
            return
        with suppress(*REFUSALS):
            wide = tensors_in(retry.run_converted(op, args, kwargs, retry.converter(retry.wider)))
            if largest := max(float(true.abs().max()) for true, is_zero in zip(wide, zeros) if is_zero):
                message = f"it gives only zeros in float16, and values up to {largest:.2g} in float32"
                self._underflow = self._notes.here("gradients-underflow", name_of(op), message, "float32", result)

    def check_gradients(self, gradients: Sequence[torch.Tensor]) -> None:
        """Up to half may be zero by design, as in LoRA's first step."""
        underflow, self._underflow = self._underflow, None
        if underflow and 2 * (zeros := sum(map(_is_zero, gradients))) > len(gradients):
            detail = f"{underflow.detail}. {zeros} of the {len(gradients)} gradients are all zero"
            self._notes.keep(underflow._replace(detail=detail))
