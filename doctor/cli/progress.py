"""Bars on standard error, while workers are busy and a person is watching."""

import threading
from typing import Any


class Bars:
    """Rich is imported with the first job, so a cached run pays nothing for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: Any = None
        self._tasks: dict[str, Any] = {}
        self._totals: dict[str, int] = {}
        self._closed = False

    def _start(self) -> Any:
        from rich import progress
        from rich.console import Console

        columns = (
            progress.SpinnerColumn("line"),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
        )
        display = progress.Progress(
            *columns, console=Console(stderr=True), transient=True, refresh_per_second=5, redirect_stdout=False
        )
        display.start()
        return display

    def expect(self, label: str, count: int) -> None:
        with self._lock:
            if self._closed:
                return
            self._display = self._display or self._start()
            self._totals[label] = self._totals.get(label, 0) + count
            if label not in self._tasks:
                self._tasks[label] = self._display.add_task(label)
            self._display.update(self._tasks[label], total=self._totals[label])

    def advance(self, label: str) -> None:
        if label in self._tasks:
            self._display.advance(self._tasks[label])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._display:
                self._display.stop()
