"""Notice whether other programs take the cores that a timing needs."""

import time
from contextlib import suppress

import psutil

#: So much of a core may go to the system's own chores.
_CHORES = 0.25
#: A core's second hardware thread adds about this much of a core.
_SIBLING = 0.25


def _allowed() -> list[int]:
    process = psutil.Process()
    return process.cpu_affinity() if hasattr(process, "cpu_affinity") else list(range(psutil.cpu_count() or 1))


def _seconds_of_others() -> float:
    """Since the machine started: what the allowed cores did, or lost to other guests, less what we did."""
    every_core = psutil.cpu_times(percpu=True)
    allowed = [every_core[number] for number in _allowed() if number < len(every_core)] or every_core
    kinds = ("user", "nice", "system", "irq", "softirq", "steal")
    seconds = sum(getattr(times, kind, 0.0) for times in allowed for kind in kinds)
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            seconds -= sum(process.cpu_times()[:4])
    return seconds


class LoadMeter:
    """From when it is made."""

    def __init__(self) -> None:
        self._began, self._before = time.monotonic(), _seconds_of_others()

    def is_machine_busy(self, threads: int) -> bool:
        """Whether the others left fewer cores free than so many threads need."""
        taken = (_seconds_of_others() - self._before) / max(time.monotonic() - self._began, 0.5)
        logical, physical = len(_allowed()), min(psutil.cpu_count(logical=False) or len(_allowed()), len(_allowed()))
        return taken > max(physical - threads, 0) + _SIBLING * (logical - physical) + _CHORES
