"""Objects that live in the caller's process. No worker could import them, so their jobs run here."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from matrix.jobs import Reply, Request
from matrix.lab import Lab, Settings
from probes import guest, randomness
from probes.worker import answer


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A job seeds the generators and sets torch's threads, as if the process were its own."""
    with guest.quietly(), randomness.kept(), ExitStack() as undo:
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.enter_context(torch.random.fork_rng([]))
        yield


def run_here(job: str, arguments: dict[str, Any]) -> Reply:
    """As a worker would, with everything passed through JSON."""
    with _undisturbed():
        return Reply(**json.loads(json.dumps(answer(job, json.loads(json.dumps(arguments))))))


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
        if len(requests) == 1 and self._module.__name__ in json.dumps(requests[0].arguments):
            return [run_here(requests[0].job, requests[0].arguments)]
        return super().submit(requests, label)

    def close(self) -> None:
        super().close()
        sys.modules.pop(self._module.__name__, None)
        for name in ("probes.backends.torch.sources", "probes.models.race"):
            if name in sys.modules:
                import_module(name).forget()
