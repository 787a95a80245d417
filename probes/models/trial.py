"""Load a whole model on one path and run it on each call."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from probes.backends import BACKENDS
from probes.models import calls
from probes.stages import Stopped

_TIMING_SECONDS = 0.3
_MOST_TIMED_RUNS = 15


def _milliseconds(session: Any, feeds: dict[str, Any], first_seconds: float) -> float:
    """The best run, which other programs disturbed least. A path that took seconds is not run again."""
    times: list[float] = []
    while first_seconds < 2 and len(times) < _MOST_TIMED_RUNS and (len(times) < 2 or sum(times) < _TIMING_SECONDS):
        start = time.perf_counter()
        session.run(feeds)
        times.append(time.perf_counter() - start)
    return 1000 * min(times or [first_seconds])


def run(
    backend: str,
    source: dict[str, Any],
    device: str,
    dtype: str,
    inputs: Sequence[str],
    output: str,
    timed: bool = False,
) -> dict[str, Any]:
    """Writes each call's outputs to ``<output>.<number>.npz``.

    Raises ``Stopped`` if the model does not load. A call that fails is in the answer, by its number.
    """
    session = BACKENDS[backend].part("models").open_model(source, device, dtype)
    failed, seconds = {}, []
    for number, path in enumerate(inputs):
        feeds, start = calls.load(path), time.perf_counter()
        try:
            results = session.run(feeds)
        except Stopped as stop:
            if stop.spoils_process:
                raise
            failed[str(number)] = stop.message
            continue
        seconds.append(time.perf_counter() - start)
        calls.save(f"{output}.{number}.npz", results)
    answer = {"failed": failed, **session.executed()}
    if timed and inputs and not failed:
        # An accelerator's first call also compiles kernels or builds an engine.
        answer["milliseconds"] = _milliseconds(session, calls.load(inputs[0]), seconds[0] * (device == "cpu"))
    return answer
