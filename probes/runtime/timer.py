"""The one way in which anything is timed."""

from __future__ import annotations

import sys
import time
from typing import Callable

#: A turn ends after the long time, or after the short time and the usual number of runs.
_LONG_SECONDS, _SHORT_SECONDS = 0.2, 0.025
_CPU_SECONDS, _MOST_CPU_RUNS = 0.1 if sys.platform == "win32" else 0.025, 2000
_SERIES_SECONDS, _SERIES_RUNS = 1.0, 200
_USUAL_RUNS, _MOST_RUNS = 4, 50
#: torch's and TensorRT's compilers settle only after a few runs.
_WARM_UP_RUNS = 3
#: For a runtime's own profiler, after one that warms up.
PROFILED_RUNS = 3


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def turn_by_cpu_time(run: Callable[[], object]) -> float:
    """The milliseconds that a run keeps a core busy, which other programs hardly change. That clock may be coarse."""
    start, runs = time.process_time(), 0
    while not runs or (time.process_time() - start < _CPU_SECONDS and runs < _MOST_CPU_RUNS):
        run()
        runs += 1
    return max(1000 * (time.process_time() - start) / runs, 1e-6)


def warm_up(run: Callable[[], object]) -> None:
    """A run that takes a second is not repeated."""
    for _ in range(_WARM_UP_RUNS):
        if seconds(run) > 1:
            return


def turn(run: Callable[[], object]) -> float:
    """The milliseconds of the best of a few runs, which other programs and cold caches disturbed least."""
    times = [seconds(run)]
    while len(times) < _MOST_RUNS and sum(times) < (_SHORT_SECONDS if len(times) >= _USUAL_RUNS else _LONG_SECONDS):
        times.append(seconds(run))
    return 1000 * min(times)


def series(run: Callable[[], object]) -> list[float]:
    """The milliseconds of each of many runs, for their percentiles."""
    warm_up(run)
    times: list[float] = []
    while len(times) < _USUAL_RUNS or (len(times) < _SERIES_RUNS and sum(times) < _SERIES_SECONDS):
        times.append(seconds(run))
    return [1000 * one for one in times]


def wait_until_idle() -> None:
    """A runtime's threads spin for a while after a run, and would slow whoever is timed next."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.02 if sys.platform == "win32" else 0.011)  # longer than a tick of the clock
        if time.process_time() - before < 0.001:
            return
