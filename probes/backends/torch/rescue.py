"""Note an op that torch refuses, and run it in another dtype or on another device, so that the pass can go on."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_map

from probes import dtypes
from probes.api.errors import lacks_resources, message_of
from probes.api.faults import Fault, FaultKind
from probes.backends.torch import retry
from probes.backends.torch.float32_reference import Float32Reference, has_values, lost
from probes.backends.torch.modes import Handler
from probes.backends.torch.notes import Notes
from probes.backends.torch.retry import REFUSALS, name_of, tensors_in

_INTEGER_OVERFLOW = re.compile(r"to type (u?int\w*|(un)?signed \w+|char|short|long) without overflow")


class Rescuer:
    """Operands that differ go to ``dtype`` and ``device``, or without those to where the op's weight is."""

    def __init__(self, notes: Notes, dtype: torch.dtype | None = None, device: str | None = None) -> None:
        self._notes, self._dtype, self._device = notes, dtype, device and torch.device(device)
        self.retrier, self.wide_values = retry.Retrier(), Float32Reference()
        #: The last error that no other dtype or device got round.
        self.last_failure: tuple[BaseException, Fault] | None = None

    def _one_device(self, given: list[torch.Tensor]) -> torch.device:
        on_meta = [tensor.device for tensor in given if tensor.is_meta]
        of_weights = [tensor.device for tensor in given if isinstance(tensor, torch.nn.Parameter)]
        others = sorted((tensor.device for tensor in given), key=lambda device: device.type == "cpu")
        return next(filter(None, (*on_meta, self._device, *of_weights, *others)))

    def _one_dtype(self, op: Any, given: list[torch.Tensor]) -> torch.dtype:
        floats = [tensor for tensor in given if tensor.is_floating_point()]
        if self._dtype is not None and any(tensor.dtype == self._dtype for tensor in floats):
            return self._dtype
        name = name_of(op)
        if floats[0] is given[0] and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))):
            return given[0].dtype  # it is written to
        widest = max(floats, key=lambda tensor: tensor.element_size()).dtype
        dtype = next((tensor.dtype for tensor in floats if isinstance(tensor, torch.nn.Parameter)), widest)
        narrowed = [tensor.detach() for tensor in floats if tensor.dtype != dtype and has_values(tensor)]
        overflows = dtype == torch.float16 and any(lost(tensor.half(), tensor).any() for tensor in narrowed)
        return widest if overflows else dtype

    def unified(self, op: Any, args: Any, kwargs: Any, run: Handler, kind: FaultKind, message: str) -> Any:
        """Give the op tensors of one device, or of one dtype. Raises if that is not what it lacked."""
        given = tensors_in((args, kwargs))
        if kind == "device-mismatch":
            device = self._one_device(given)
            convert, works_as = retry.converter(lambda dtype: dtype, device), str(device)
        else:
            one, floats = self._one_dtype(op, given), {tensor.dtype for tensor in given if tensor.is_floating_point()}
            mixed = floats if len(floats) > 1 else {tensor.dtype for tensor in given} - {torch.bool}
            convert, works_as = retry.converter(lambda dtype: one if dtype in mixed else dtype), dtypes.canonical(one)

        def again(*new_args: Any, **new_kwargs: Any) -> Any:
            return run(op, new_args, new_kwargs)

        again.__dict__.update(__name__=name_of(op), _schema=getattr(op, "_schema", None))
        result = retry.run_converted(again, args, kwargs, convert)
        self._notes.note(kind, name_of(op), message, works_as, given)
        return result

    def _retried(self, op: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        result, fallback = self.retrier.retried(op, args, kwargs, error)
        kind: FaultKind = "float16-overflow" if "without overflow" in str(error) else "no-kernel"
        fault = self._notes.here(kind, name_of(op), message_of(error), fallback.describe())
        self._notes.keep(fault._replace(dtype=dtypes.canonical(fallback.asked), device=fallback.device.type))
        return result

    def _run_once_more(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except REFUSALS as error:
            return self._retried(op, args, kwargs, error)

    def _rescued(self, op: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        if not isinstance(error, REFUSALS) or name_of(op) in retry.NO_OPS or lacks_resources(str(error)):
            raise error
        if _INTEGER_OVERFLOW.search(str(error)):  # a wider integer would be another program
            raise error
        given, message = tensors_in((args, kwargs)), message_of(error)
        if len({tensor.device for tensor in given}) > 1 and not retry.lacks_kernel(error):
            with suppress(Exception):
                return self.unified(op, args, kwargs, self.run, "device-mismatch", message)
        kinds = {tensor.dtype for tensor in given} - {torch.bool}
        mixed = len(kinds) > 1 and "type" in str(error).lower() and "without overflow" not in message
        if (mixed and not retry.lacks_kernel(error)) or retry.is_mixed_product(op, given):
            with suppress(Exception):
                return self.unified(op, args, kwargs, self._run_once_more, "dtype-mismatch", message)
        if any(self.wide_values.of(tensor) is not None for tensor in given) and not retry.lacks_kernel(error):
            with suppress(Exception):  # it only met the infinity of an earlier overflow
                wide = retry.run_converted(op, args, kwargs, self.wide_values.widened)
                return tree_map(retry.converter(lambda one: torch.float16 if one == torch.float32 else one), wide)
        return self._retried(op, args, kwargs, error)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except (*REFUSALS, IndexError, ValueError) as error:
            if self.last_failure and error is self.last_failure[0]:
                raise
            try:
                return self._rescued(op, args, kwargs, error)
            except Exception as last:
                self.last_failure = last, self._notes.here("run-failure", name_of(op), message_of(last))
                raise

    #: For a function that Python calls. Its ops have had their own chance.
    call = run
