"""Objects that live in the caller's process. No worker could import them, so their jobs run here."""

from __future__ import annotations

import gc
import json
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from matrix.jobs import Reply, Request
from matrix.lab import Lab, Settings
from probes.backends import loading
from probes.worker import answer


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A job seeds the generators, sets torch's threads and tunes the collector, as if the process were its own."""
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(gc.set_threshold, *gc.get_threshold())
        undo.callback(gc.unfreeze if not gc.get_freeze_count() else int)
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.enter_context(torch.random.fork_rng(None if torch.cuda.is_initialized() else []))
        yield


class LiveLab(Lab):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._module = ModuleType(f"optdoctor_live_{os.urandom(8).hex()}")
        sys.modules[self._module.__name__] = self._module

    def share(self, name: str, make: Callable[[], Any]) -> str:
        """Gives the ``module:function`` by which jobs reach it."""
        setattr(self._module, name, make)
        return f"{self._module.__name__}:{name}"

    def submit(self, requests: Sequence[Request], label: str = "") -> list[Reply]:
        arguments = json.dumps(requests[0].arguments) if len(requests) == 1 else ""
        if self._module.__name__ not in arguments:
            return super().submit(requests, label)
        loading.switch_off_telemetry()
        with _undisturbed():
            return [Reply(**json.loads(json.dumps(answer(requests[0].job, json.loads(arguments)))))]

    def close(self) -> None:
        super().close()
        sys.modules.pop(self._module.__name__, None)
        for name in ("probes.backends.torch.sources", "probes.models.race"):
            if name in sys.modules:
                import_module(name).forget()
