"""Run the ops that have no kernel in a wider dtype or on the CPU.

A call from Python is converted above autograd, so that its backward pass is wide too, wherever it runs.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

from probes import dtypes
from probes.api.errors import message_of
from probes.backends.torch.modes import Functions, Ops
from probes.backends.torch.retry import (
    NO_OPS,
    REFUSALS,
    Retrier,
    is_mixed_product,
    lacks_kernel,
    may_lack_kernel,
    name_of,
)

#: Gets the op, the dtype and device asked for, those that were used, and torch's refusal.
Recorder = Callable[[str, str, str, str, str, str], None]


class _FallbackHandler(threading.local):
    def __init__(self, record: Recorder, retrier: Retrier) -> None:
        self._record, self._retrier = record, retrier
        self._in_function = False

    def _retried(self, op: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        if name_of(op) in NO_OPS or is_mixed_product(op, (args, kwargs)) or not may_lack_kernel(error, (args, kwargs)):
            raise error
        result, fallback = self._retrier.retried(op, args, kwargs, error)
        asked, used = dtypes.canonical(fallback.asked), dtypes.canonical(fallback.dtype)
        device = fallback.device.type
        self._record(name_of(op), asked, device, used, "cpu" if fallback.on_cpu else device, message_of(error))
        return result

    def _whole(self, function: Any, args: Any, kwargs: Any) -> Any:
        before, self._in_function = self._in_function, True
        try:
            return self._retrier.following(function, args, kwargs, function(*args, **kwargs))
        except REFUSALS as error:
            return self._retried(function, args, kwargs, error)
        finally:
            self._in_function = before

    def function(self, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            return self._whole(function, args, kwargs)
        except REFUSALS as error:
            if not lacks_kernel(error):
                raise
        return function(*args, **kwargs)  # op by op: the narrow dtype arises inside it, as under autocast

    def op(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except REFUSALS as error:
            if self._in_function:
                raise
            return self._retried(op, args, kwargs, error)


@contextmanager
def fallback_mode(record: Recorder) -> Iterator[None]:
    handler = _FallbackHandler(record, Retrier())
    with Ops(handler.op), Functions(handler.function):
        yield
