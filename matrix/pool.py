"""Long-lived workers, of which ``jobs`` run at once.

A backend is imported once, the slowest first. It gets a further worker only when enough of its
work waits to pay for another import.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from matrix.jobs import Call, Job
from matrix.process import Process
from probes.api.errors import BackendError
from probes.api.jobs import Reply
from probes.api.outcome import Status
from probes.backends import BACKENDS
from probes.runtime import loading

#: Jobs travel in batches of about this long, so that none waits for the pool in between.
_BATCH_SECONDS = 0.1
_LEAST_IMPORT_SECONDS = 30


@dataclass
class _Task:
    job: Job[Any]
    done: Callable[[Reply[Any]], None]
    ended_a_worker: bool = False

    @property
    def needs_new_worker(self) -> bool:
        return self.job.fresh or self.ended_a_worker


@dataclass
class _Worker:
    kind: str
    process: Process
    busy: bool = True
    served: int = 0
    backends: set[str] = field(default_factory=set)

    def import_seconds(self, backend: str) -> float:
        loaded = {library for name in self.backends for library in BACKENDS[name].import_seconds}
        return sum(seconds for library, seconds in BACKENDS[backend].import_seconds.items() if library not in loaded)


class Pool:
    def __init__(self, start: Callable[[], Process], jobs: int, timeout: float) -> None:
        self._start = start
        self._timeout = timeout
        self._changed = threading.Condition()
        self._waiting: dict[str, deque[_Task]] = {name: deque() for name in BACKENDS}
        self._workers: list[_Worker] = []
        self._broken: dict[str, str] = {}
        self._closed = False
        # Linux ends a worker with the thread that started it, so these last as long as the pool.
        for _ in range(jobs):
            threading.Thread(target=self._serve, daemon=True).start()

    def map(self, jobs: Sequence[Job[Any]], progress: Callable[[], None] = lambda: None) -> list[Reply[Any]]:
        """Run the jobs and wait for them. Several threads may call this at once."""
        replies: dict[int, Reply[Any]] = {}
        finished = threading.Event()

        def task(position: int) -> _Task:
            def done(reply: Reply[Any]) -> None:
                replies[position] = reply
                progress()
                if len(replies) == len(jobs):
                    finished.set()

            return _Task(jobs[position], done)

        with self._changed:
            for position, job in enumerate(jobs):
                self._waiting[job.backend].append(task(position))
            self._changed.notify_all()
        while jobs and not finished.wait(0.2):  # in steps, because on Windows Ctrl-C cannot end a wait
            if self._closed:
                raise InterruptedError("the pool was closed")
        return [replies[position] for position in range(len(jobs))]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in list(self._workers):
            worker.process.stop()

    def _serve(self) -> None:
        while True:
            with self._changed:
                while not self._closed and not (backend := self._slowest_ready()):
                    self._changed.wait()
                if self._closed:
                    return
                batch = self._take_batch(backend)
                try:
                    worker = self._claim(backend, batch[0])
                except OSError as error:
                    for task in batch:
                        task.done(
                            Reply(error=BackendError(Status.ERROR, None, f"cannot start a worker: {error}", (), True))
                        )
                    continue
                self._changed.notify_all()
            left = self._work(worker, backend, batch)
            with self._changed:
                self._waiting[backend].extendleft(reversed(left))
                worker.busy = False
                if not worker.process.alive:
                    self._workers.remove(worker)
                self._changed.notify_all()

    def _backlog(self, backend: str) -> float:
        return sum(task.job.seconds for task in self._waiting[backend])

    def _idle_worker(self, backend: str) -> _Worker | None:
        idle = [worker for worker in self._workers if not worker.busy and worker.kind == BACKENDS[backend].process]
        return min(idle, key=lambda worker: worker.import_seconds(backend), default=None)

    def _is_ready(self, backend: str) -> bool:
        spec = BACKENDS[backend]
        if self._waiting[backend][0].needs_new_worker or self._idle_worker(backend):
            return True
        workers = sum(worker.kind == spec.process for worker in self._workers)
        return not workers or self._backlog(backend) > 1.5 * workers * sum(spec.import_seconds.values())

    def _slowest_ready(self) -> str:
        """Empty if no waiting work should start now."""
        ready = [name for name, tasks in self._waiting.items() if tasks and self._is_ready(name)]
        return max(ready, key=lambda name: sum(BACKENDS[name].import_seconds.values()), default="")

    def _take_batch(self, backend: str) -> list[_Task]:
        waiting = self._waiting[backend]
        batch = [waiting.popleft()]
        seconds = _BATCH_SECONDS if batch[0].job.fresh else batch[0].job.seconds
        while waiting and seconds < _BATCH_SECONDS and not waiting[0].needs_new_worker:
            batch.append(waiting.popleft())
            seconds += batch[-1].job.seconds
        return batch

    def _claim(self, backend: str, first: _Task) -> _Worker:
        worker = None if first.needs_new_worker else self._idle_worker(backend)
        if worker is None:
            worker = _Worker("" if first.job.fresh else BACKENDS[backend].process, self._start())
            self._workers.append(worker)
        worker.busy = True
        return worker

    def _load(self, worker: _Worker, backend: str) -> str:
        """Import a backend in a worker. Gives the reason if that fails."""
        spec = BACKENDS[backend]
        for needed in spec.needs:
            if self._load(worker, needed):
                return f"needs {BACKENDS[needed].title}, which does not import"
        if backend not in self._broken and backend not in worker.backends:
            patience = max(_LEAST_IMPORT_SECONDS, 2 * self._timeout)
            (reply,) = worker.process.run([Call(loading.load, backend)], patience)
            if reply.error:
                self._broken[backend] = f"import {spec.module}: {reply.error.message}"
            worker.backends.add(backend)
        return self._broken.get(backend, "")

    def _work(self, worker: _Worker, backend: str, batch: list[_Task]) -> list[_Task]:
        """Run a batch, and give back the tasks that must run elsewhere."""
        if problem := self._load(worker, backend):
            for task in batch:
                task.done(Reply(error=BackendError(Status.UNAVAILABLE, "load", problem, transient=True)))
            return []
        left = deque(batch)
        for reply in worker.process.run([task.job.call for task in batch], self._timeout):
            if reply.error and reply.error.is_fatal and worker.served and not left[0].ended_a_worker:
                left[0].ended_a_worker = True  # an earlier job may have done the damage
                break
            worker.served += 1
            left.popleft().done(reply)
        if batch[0].job.fresh:
            worker.process.stop()
        return list(left)
