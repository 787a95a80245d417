"""Get a program past the calls that torch refuses, unless the program would catch the error itself."""

from __future__ import annotations

import math
import threading
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_map

from probes import dtypes
from probes.api.errors import message_of
from probes.backends.torch import retry
from probes.backends.torch.dry_run import why_unavailable
from probes.backends.torch.modes import Ops
from probes.backends.torch.notes import Notes
from probes.backends.torch.rescue import Rescuer
from probes.backends.torch.retry import REFUSALS, name_of, tensors_in
from probes.backends.torch.stand_in_device import ACCELERATORS
from probes.watch.catching import is_caught
from probes.watch.uncaught import SEEN

_MOST_OPERANDS = 6


class _Calls(threading.local):
    #: How many functions are running that may yet be run again as a whole.
    depth = 0


def _accelerator_of(leaf: Any) -> str:
    kind = str(leaf).partition(":")[0] if isinstance(leaf, (str, torch.device)) else ""
    return kind if kind in ACCELERATORS else ""


def _described(tensor: torch.Tensor) -> str:
    shape = "nested" if tensor.is_nested else "x".join(map(str, tensor.shape)) or "scalar"
    return f"{dtypes.canonical(tensor.dtype)} {shape} on {tensor.device}"


class ProgramRescuer(Rescuer):
    """As in ``fallbacks``, a call is first run again as a whole, so that its backward pass is wide too."""

    def __init__(self, notes: Notes) -> None:
        super().__init__(notes)
        self._calls = _Calls()
        self.has_rescued_an_op = False

    def _on_cpu(self, function: Any, args: Any, kwargs: Any, error: Exception, device: str) -> Any:
        if name_of(function) == device:
            result = args[0]
        else:
            args, kwargs = tree_map(lambda leaf: "cpu" if _accelerator_of(leaf) else leaf, (args, kwargs))
            result = function(*args, **kwargs)
        fault = self._notes.here("device-unavailable", name_of(function), message_of(error), "cpu")
        self._notes.keep(fault._replace(device=device))
        return result

    def _for_numpy(self, function: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        tensor, steps = args[0], []
        if tensor.requires_grad:
            tensor, steps = tensor.detach(), [".detach()"]
        if tensor.dtype != torch.float16 and retry.wider(tensor.dtype) != tensor.dtype:
            steps.append(".float()" if tensor.is_floating_point() else ".cfloat()")
            tensor = tensor.to(retry.wider(tensor.dtype))
        if tensor.device.type != "cpu":
            tensor, steps = tensor.cpu(), [*steps, ".cpu()"]
        result = function(tensor, *args[1:], **kwargs)
        self._notes.note("not-for-numpy", "numpy", message_of(error), "".join(steps), args[0])
        return result

    def _with_constants_that_fit(self, op: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        """The lowest number of the dtype keeps a mask a mask, where minus infinity would make a full one NaN."""
        found = [*retry.dtypes_in((args, kwargs)), torch.get_default_dtype()]
        dtype = next(one for one in found if one.is_floating_point)
        largest = torch.finfo(dtype).max

        def fitted(leaf: Any) -> Any:
            is_too_large = type(leaf) in (int, float) and largest < abs(leaf) < math.inf
            return math.copysign(largest, leaf) if is_too_large else leaf

        result = op(
            *[one if isinstance(one, (tuple, list)) else fitted(one) for one in args], **tree_map(fitted, kwargs)
        )
        fault = self._notes.here("constant-too-large", name_of(op), message_of(error))
        self._notes.keep(fault._replace(dtype=dtypes.canonical(dtype)))
        return result

    def _rescued(self, op: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        name = name_of(op)
        device = next(filter(None, map(_accelerator_of, (name, *args, *kwargs.values()))), "")
        if device and why_unavailable(device):
            return self._on_cpu(op, args, kwargs, error, device)
        if name in ("numpy", "__array__"):
            with suppress(*REFUSALS):
                return self._for_numpy(op, args, kwargs, error)
        if "without overflow" in str(error):
            with suppress(*REFUSALS):
                return self._with_constants_that_fit(op, args, kwargs, error)
        if "can't be cast" in str(error):  # the result would be rounded to the integers that it is written to
            raise error
        if "Long" in str(error):
            with suppress(*REFUSALS):
                return self._with_long_indices(op, args, kwargs, error)
        return super()._rescued(op, args, kwargs, error)

    def _with_long_indices(self, op: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        small = (torch.int8, torch.uint8, torch.int16, torch.int32)
        result = retry.run_converted(
            op, args, kwargs, retry.converter(lambda one: torch.int64 if one in small else one)
        )
        self._notes.note("dtype-mismatch", name_of(op), message_of(error), "int64")
        return result

    def _note_operands(self, op: Any, args: Any, kwargs: Any, error: Exception) -> None:
        operands, module = tensors_in((args, kwargs))[:_MOST_OPERANDS], self._notes.tracker.here().module
        if operands:
            setattr(
                error, SEEN, f"{name_of(op)}{module and f' in {module}'} got {', '.join(map(_described, operands))}."
            )

    def _whole(self, op: Any, args: Any, kwargs: Any) -> Any:
        self._calls.depth += 1
        try:
            return op(*args, **kwargs)
        except (*REFUSALS, IndexError, ValueError, AssertionError) as error:
            if is_caught(error):
                raise
            try:
                return self._rescued(op, args, kwargs, error)
            except Exception as last:
                self._note_operands(op, args, kwargs, last)
                raise
        finally:
            self._calls.depth -= 1

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._calls.depth:
            return op(*args, **kwargs)
        known = self._notes.count
        result = self._whole(op, args, kwargs)
        self.has_rescued_an_op |= self._notes.count > known
        return result

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            return self._whole(function, args, kwargs)
        except REFUSALS as error:
            if not (retry.lacks_kernel(error) and hasattr(error, SEEN)):
                raise
        with Ops(self.run):  # op by op: the narrow dtype arises inside it, as under autocast
            return function(*args, **kwargs)
