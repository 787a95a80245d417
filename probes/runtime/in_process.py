"""Use a backend in the caller's own process, and leave no trace of it there."""

from __future__ import annotations

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from probes.backends import BACKENDS
from probes.runtime import capture, loading, randomness


def _without_telemetry(undo: ExitStack) -> None:
    undo.enter_context(loading.hidden(("openvino_telemetry",)))
    for backend in BACKENDS.values():
        for name in backend.environment.keys() - os.environ.keys():
            os.environ[name] = backend.environment[name]
            undo.callback(os.environ.pop, name, None)


@contextmanager
def quietly() -> Iterator[None]:
    """No output, no warnings and no telemetry. The collector, which ``loading`` tunes, is set back."""
    with ExitStack() as undo:
        _without_telemetry(undo)
        undo.callback(gc.set_threshold, *gc.get_threshold())
        undo.callback(gc.enable if gc.isenabled() else gc.disable)
        if not gc.get_freeze_count():
            undo.callback(gc.unfreeze)
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if sys.stdout and sys.stderr:  # a windowed program has neither
            sys.stdout.flush()
            sys.stderr.flush()
            undo.enter_context(capture.printed())
        yield


@contextmanager
def as_worker() -> Iterator[None]:
    """For a job, which seeds the generators and sets torch's threads as if the process were its own."""
    with quietly(), randomness.kept(), ExitStack() as undo:
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.enter_context(torch.random.fork_rng([]))
        yield
