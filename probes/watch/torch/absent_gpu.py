"""Follow a program that was written for CUDA, on a machine where torch has no GPU."""

from __future__ import annotations

import functools
import inspect
import warnings
from typing import Any, Callable

import torch

from probes import dtypes
from probes.api.errors import message_of
from probes.watch.catching import is_caught
from probes.watch.program import Program
from probes.watch.torch.watcher import ProgramWatcher

#: The functions of ``torch.cuda`` that a program can go on without, and what they give instead.
_ON_THE_CPU = {
    "set_device": None,
    "synchronize": None,
    "reset_peak_memory_stats": None,
    "current_device": "cpu",
    "get_device_name": "cpu",
}


def stand_in_for_cuda(program: Program, watcher: ProgramWatcher) -> None:
    def call(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except (AssertionError, AttributeError, RuntimeError) as error:
            if torch.cuda.device_count() or is_caught(error):
                raise
            fault = watcher.notes.here("device-unavailable", f"torch.cuda.{name}", message_of(error), "cpu")
            watcher.notes.keep(fault._replace(device="cuda"))
            return _ON_THE_CPU[name]

    for name in () if torch.version.cuda and program.config.has_gpu else _ON_THE_CPU:
        program.wrap(torch.cuda, name, functools.partial(call, name))


def follow_cuda_autocast(watcher: ProgramWatcher) -> None:
    """Without a GPU torch switches it off, and forgets that it was asked for.

    Only ``__new__`` is set on the class, since TorchScript compiles its other methods.
    """

    @functools.lru_cache(maxsize=None)
    def followed(kind: Any) -> Any:
        def start(self: Any, *args: Any, **kwargs: Any) -> None:
            kind.__init__(self, *args, **kwargs)
            given = inspect.signature(kind.__init__).bind(self, *args, **kwargs).arguments
            self.asked_for = dtypes.canonical(given.get("dtype") or "float16") if given.get("enabled", True) else ""

        def enter(self: Any) -> Any:
            self.before, watcher.thread.cuda_autocast_dtype = watcher.thread.cuda_autocast_dtype, self.asked_for
            return kind.__enter__(self)

        def leave(self: Any, *error: Any) -> Any:
            watcher.thread.cuda_autocast_dtype = self.before
            return kind.__exit__(self, *error)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the older class is deprecated
            return type(kind.__name__, (kind,), {"__init__": start, "__enter__": enter, "__exit__": leave})

    def new(kind: Any, *args: Any, **kwargs: Any) -> Any:
        is_for_cuda = kind is torch.cuda.amp.autocast or kwargs.get("device_type", next(iter(args), "")) == "cuda"
        return object.__new__(followed(kind) if is_for_cuda and not torch.cuda.device_count() else kind)

    torch.autocast.__new__ = staticmethod(new)
