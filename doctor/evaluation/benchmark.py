"""Time models against each other. They take turns, so that a change in the machine's load meets them all."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from matrix.executor import Executor, Isolation
from matrix.session import Session
from probes.api.errors import BackendError
from probes.api.models import LiveModel, RunnerConfig, Target
from probes.api.trials import Sample
from probes.runtime import cells, trial

#: Less than this is never a gain, however steady the clock.
LEAST_GAIN = 1.05
_WORKLOAD_ROUNDS = 5


class Timing(NamedTuple):
    """How long a call takes, and how that compares with the original."""

    milliseconds: float
    #: Its best turn.
    best: float
    speedup: float = 1.0
    #: How far a round's own speed-up usually lies from the rounds' median, as a fraction of it.
    spread: float = 0.0
    is_clearly_faster: bool = False


class BenchmarkError(Exception):
    def __init__(self, config: RunnerConfig, error: BackendError) -> None:
        super().__init__(error.message)
        self.config, self.error = config, error


def timing_of(times: Sequence[float], original: Sequence[float]) -> Timing:
    """By the lower quartiles, since other programs only ever add time. A gain must also show in the usual round."""
    ours, theirs = (sorted(turns)[len(turns) // 4] for turns in (times, original))
    ratios = [other / own for own, other in zip(times, original, strict=True)]
    usual = statistics.median(ratios)
    spread = statistics.median_high(abs(ratio / usual - 1) for ratio in ratios)
    beats = min(usual, theirs / ours) > max(1 + 2 * spread, LEAST_GAIN)
    return Timing(ours, min(times), theirs / ours, spread, beats)


def _close(executor: Executor, config: RunnerConfig) -> None:
    with suppress(BackendError):
        executor.run(trial.end_turns, config)


def _on_one_thread(config: RunnerConfig) -> RunnerConfig:
    return config._replace(settings={**config.settings, "threads": 1})


def against_workload(session: Session, config: RunnerConfig, device: str, sample: Sample, workload: str) -> Timing:
    """With a fixed workload on the same runtime as the original. On the CPU it goes by CPU time, which other programs
    hardly change. Raises ``BackendError`` if either fails.
    """
    by_cpu_time, target = device == "cpu", Target(config.runtime, device, "float32")
    config = _on_one_thread(config) if by_cpu_time else config
    executor, times, fixed = session.executor(config.runtime, "Timing"), [], []
    try:
        for _ in range(_WORKLOAD_ROUNDS):
            times.append(executor.run(trial.take_turn, config, sample, by_cpu_time))
            fixed.append(executor.run(cells.workload_turn, target, workload, by_cpu_time))
    finally:
        _close(executor, config)
    return timing_of(times, fixed)


def benchmark(
    session: Session, configs: Sequence[RunnerConfig], sample: Sample, rounds: int, by_cpu_time: bool = False
) -> list[Timing]:
    """The first is the original. Each round begins with another, so that none always follows the same one.

    ``by_cpu_time`` is for a busy machine. Threads that wait for each other would spin, so each model gets one.
    """
    given = configs
    if by_cpu_time:
        configs = list(map(_on_one_thread, given))
    times: list[list[float]] = [[] for _ in configs]
    executors = []
    with ExitStack() as closing:
        for config in configs:
            isolation = Isolation.THIS_PROCESS if isinstance(config.model, LiveModel) else Isolation.SHARED_WORKER
            executors.append(session.executor(config.runtime, "Timing", isolation))
            closing.callback(_close, executors[-1], config)
        for position in ((start + step) % len(configs) for start in range(rounds) for step in range(len(configs))):
            try:
                times[position].append(executors[position].run(trial.take_turn, configs[position], sample, by_cpu_time))
            except BackendError as error:
                raise BenchmarkError(given[position], error) from error
    return [timing_of(own, times[0]) for own in times]
