"""Know when a program is under CUDA's autocast, on a machine that has no GPU."""

from __future__ import annotations

import functools
from typing import Any

import torch

from probes.watch.torch.watcher import ProgramWatcher


def follow_cuda_autocast(watcher: ProgramWatcher) -> None:
    """Without a GPU torch switches it off, and forgets that it was asked for.

    Only ``__new__`` is set on the class, since TorchScript compiles its other methods.
    """

    @functools.lru_cache(maxsize=None)
    def followed(kind: Any, is_enabled: bool) -> Any:
        def enter(self: Any) -> Any:
            self.outer_count, watcher.thread.cuda_autocasts = watcher.thread.cuda_autocasts, int(is_enabled)
            return kind.__enter__(self)

        def leave(self: Any, *error: Any) -> Any:
            watcher.thread.cuda_autocasts = self.outer_count
            return kind.__exit__(self, *error)

        return type(kind.__name__, (kind,), {"__enter__": enter, "__exit__": leave})

    def new(kind: Any, *args: Any, **kwargs: Any) -> Any:
        names = ("enabled",) if kind is torch.cuda.amp.autocast else ("device_type", "dtype", "enabled")
        given = {"device_type": "cuda" if kind is torch.cuda.amp.autocast else "", **dict(zip(names, args)), **kwargs}
        is_lost = given["device_type"] == "cuda" and not torch.cuda.device_count()
        return object.__new__(followed(kind, bool(given.get("enabled", True))) if is_lost else kind)

    torch.autocast.__new__ = staticmethod(new)
