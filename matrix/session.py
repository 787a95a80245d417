"""One stack, with its cache and its workers. Nothing starts until a result is not in the cache."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from matrix import cache, machine, stack
from matrix.catalog import Catalog
from matrix.cell_source import CellSource
from matrix.environment import BackendInfo, Environment
from matrix.errors import UsageError
from matrix.executor import Executor, Isolation
from matrix.fallbacks import with_fallbacks
from matrix.jobs import Call, Job
from matrix.selection import Selection
from probes import plugins
from probes.api import wire
from probes.api.backend import CUSTOM_OPS, Device
from probes.api.errors import BackendError
from probes.api.jobs import Reply
from probes.api.outcome import Cell, Outcome, Status
from probes.backends import BACKENDS
from probes.modes import COMPILE
from probes.runtime import loading
from probes.runtime.cells import run_cell
from probes.runtime.cores import cores

if TYPE_CHECKING:
    from matrix.pool import Pool
    from matrix.process import Process
    from matrix.tempdir import TempDir

_T = TypeVar("_T")


class Progress(Protocol):
    def expect(self, label: str, count: int) -> None: ...

    def advance(self, label: str) -> None: ...


class Settings(NamedTuple):
    python: str | None = None
    use_cache: bool = True
    jobs: int | None = None
    timeout: float = 60.0
    #: Shows a line on a job that is long for a good reason, such as a download.
    say: Callable[[str], None] = lambda line: None
    #: The whole paths of the libraries with an ONNX model's custom ops.
    custom_ops: Sequence[str] = ()
    #: The whole paths of the files with further ops for the matrix.
    probes: Sequence[str] = ()


#: The usual time-out for a job on a whole model.
MODEL_SECONDS = 600.0
_PROBES_SECONDS = 30.0
#: To schedule by, for a cell that is compiled.
_COMPILE_SECONDS = 3.0


class Session(CellSource):
    """The interpreter under test, with the cache of its results and the workers that run in it."""

    def __init__(self, settings: Settings = Settings(), progress: Progress | None = None) -> None:  # noqa: B008
        self.settings = settings
        self.stack = stack.examine(settings.python)
        self.machine = machine.examine()
        self._progress = progress
        #: Stands for all that can change a result. None if nothing is to be remembered.
        self.cache_key = cache.stack_key(self.stack, self.machine) if settings.use_cache else None
        self._cache_files: dict[str, cache.CacheFile] = {}
        self._backends: dict[str, BackendInfo] = {}
        #: Results that hold for this run only.
        self._unstored: dict[str, Reply[Any]] = {}
        self._lock = threading.RLock()
        self._pool: Pool | None = None
        self._temp: TempDir | None = None
        self._closed = False
        #: Runs the jobs on a live model, if another process holds it.
        self.live_process: Callable[[Sequence[Job[Any]]], list[Reply[Any]]] | None = None

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for resource in (self._pool, self._temp):
                if resource:
                    resource.close()
            for file in self._cache_files.values():
                file.save()

    @cached_property
    def catalog(self) -> Catalog:
        plugins.declared(plugins.OPS_GROUP)  # so that the catalogue reports a mistake in one
        catalog = Catalog(self.settings.use_cache)
        if self.settings.probes or plugins.declared(plugins.OPS_GROUP):
            from matrix.custom_catalog import entries

            catalog.extend(entries(self.settings.probes, self._cache_file("probes"), self.run_on_probes))
        return catalog

    def run_on_probes(self, call: Call[_T]) -> _T:
        """In a process of its own, with no backend. What fails there is a mistake in the user's probes."""
        process = self._start_process(self.workspace())
        try:
            (reply,) = process.run([call], max(2 * self.settings.timeout, _PROBES_SECONDS))
            return reply.result()
        except BackendError as error:
            raise UsageError(f"cannot use the probes: {error.message}") from None
        finally:
            process.stop()

    @property
    def jobs(self) -> int:
        return self.settings.jobs or min(cores(), 8)

    def warm(self, backends: Sequence[str], workers: int = 1, needed: bool = False) -> None:
        """Have workers import these backends while this process does other work.

        Unless it is ``needed`` anyway, a backend that has cached results is left alone.
        """
        present = [name for name in backends if name in BACKENDS and self.stack.has(name)]
        cold = [name for name in present if needed or not self._cache_file(name).stored]
        # Work that is said to be this long gets a worker of its own.
        seconds = float("inf") if workers > 1 else 0.0
        jobs = [Job(name, Call(loading.load, name), seconds=seconds) for name in cold]

        def work() -> None:
            with suppress(InterruptedError):
                self._started_pool().map(jobs * workers)

        if jobs:
            threading.Thread(target=work, daemon=True).start()

    @property
    def environment(self) -> Environment:
        return Environment(
            self.stack, self.machine, {name: self._backends[name] for name in BACKENDS if name in self._backends}
        )

    def workspace(self) -> str:
        """A new folder for files that travel to workers. It goes when the session closes."""
        from matrix.tempdir import TempDir

        with self._lock:
            if self._closed:
                raise InterruptedError("the session was closed")
            self._temp = self._temp or TempDir()
            return self._temp.subfolder()

    def _start_process(self, folder: str) -> Process:
        from matrix.process import Process

        told = {CUSTOM_OPS: self.settings.custom_ops, plugins.VARIABLE: plugins.backends()}
        variables = {name: json.dumps(value) for name, value in told.items()}
        return Process(self.stack.command, folder, self.settings.say, variables)

    def _started_pool(self) -> Pool:
        from matrix.pool import Pool

        with self._lock:
            if not self._pool:
                self._pool = Pool(partial(self._start_process, self.workspace()), self.jobs, self.settings.timeout)
            return self._pool

    def submit(self, jobs: Sequence[Job[_T]], label: str = "") -> list[Reply[_T]]:
        """Run jobs in workers, and remember nothing."""
        if not jobs:
            return []
        if not self._progress:
            return self._started_pool().map(jobs)
        label = label or BACKENDS[jobs[0].backend].title
        self._progress.expect(label, len(jobs))
        return self._started_pool().map(jobs, partial(self._progress.advance, label))

    def executor(self, backend: str, label: str = "", isolation: Isolation = Isolation.SHARED_WORKER) -> Executor:
        """``label`` names its jobs in the progress bars."""
        if isolation is Isolation.THIS_PROCESS and self.live_process:
            return Executor(self.live_process, backend, Isolation.SHARED_WORKER)
        return Executor(partial(self.submit, label=label), backend, isolation)

    def _cache_file(self, backend: str) -> cache.CacheFile:
        with self._lock:
            if backend not in self._cache_files:
                self._cache_files[backend] = cache.CacheFile(self.cache_key and f"{backend}-{self.cache_key}")
            return self._cache_files[backend]

    def run_cached(self, jobs: dict[str, Job[_T]]) -> dict[str, Reply[_T]]:
        """Run the jobs whose keys have no reply yet."""
        files = {name: self._cache_file(name) for name in {job.backend for job in jobs.values()}}
        known = {key: wire.decode(files[job.backend].get(key)) or self._unstored.get(key) for key, job in jobs.items()}
        missing = [key for key, reply in known.items() if reply is None]
        for key, reply in zip(missing, self.submit([jobs[key] for key in missing]), strict=True):
            known[key] = reply
            with self._lock:
                if self.cache_key and not (reply.error and reply.error.transient):
                    files[jobs[key].backend].added[key] = wire.encode(reply)
                else:
                    self._unstored[key] = reply
        return {key: reply for key, reply in known.items() if reply}

    def run_one_cached(self, key: str, job: Job[_T]) -> Reply[_T]:
        return self.run_cached({key: job})[key]

    def backend(self, name: str) -> BackendInfo:
        if name not in self._backends:
            self._backends[name] = self._describe(name)
        return self._backends[name]

    def _describe(self, name: str) -> BackendInfo:
        backend = BACKENDS[name]
        if not self.stack.has(name):
            return BackendInfo(False, problem=f"{backend.module} is not installed")
        version = next(filter(None, map(self.stack.packages.get, backend.distributions)), "")
        if lacks := next((needed for needed in backend.needs if not self.stack.has(needed)), ""):
            return BackendInfo(True, version, f"needs {BACKENDS[lacks].title}, which is not installed", lacks=lacks)
        reply = self.run_one_cached(name, Job(name, Call(loading.describe, backend)))
        if reply.error:
            lacks = next((needed for needed in backend.needs if self._describe(needed).problem), "")
            return BackendInfo(True, version, reply.error.message, lacks=lacks)
        library = reply.result()
        if not version or library.version.startswith(f"{version}+"):  # it says which build it is, such as +cpu
            version = library.version
        return BackendInfo(
            True, version, "", tuple(self._examined(name, one) for one in library.devices), library.build
        )

    def _examined(self, backend: str, device: Device) -> Device:
        """In a job of its own, so that an accelerator that crashes or is full for now costs nothing else."""
        if device.name == "cpu":
            return device
        job = Job(backend, Call(BACKENDS[backend].examine, device))
        reply = self.run_one_cached(f"device {backend}/{device.name}", job)
        return device._replace(problem=reply.error.message) if reply.error else reply.result()

    def _outcome(self, cell: Cell, reply: Reply[Outcome] | None) -> Outcome:
        if reply is None:
            return Outcome(cell, Status.UNAVAILABLE, "load", self.backend(cell.backend).why_unavailable(cell.device))
        cached = self.catalog.cache_key(cell) in self._cache_files[cell.backend].stored
        if reply.error:
            return Outcome(cell, reply.error.status, reply.error.stage, reply.error.message, cached=cached)
        return replace(reply.result(), cached=True) if cached else reply.result()

    def _plain_outcomes(self, cells: Sequence[Cell]) -> list[Outcome]:
        usable = {
            place for place in {cell[:2] for cell in cells} if not self.backend(place[0]).why_unavailable(place[1])
        }
        key_of = self.catalog.cache_key
        replies = self.run_cached({key_of(cell): self._job(cell) for cell in cells if cell[:2] in usable})
        return [self._outcome(cell, replies.get(key_of(cell))) for cell in cells]

    def _job(self, cell: Cell) -> Job[Outcome]:
        seconds = _COMPILE_SECONDS if cell.mode == COMPILE else BACKENDS[cell.backend].cell_seconds
        return Job(cell.backend, Call(run_cell, cell, self.catalog.source(cell.op)), seconds=seconds)

    def outcomes(self, cells: Sequence[Cell]) -> list[Outcome]:
        """Run the cells, and the alternatives of those that fail."""
        return with_fallbacks(self._plain_outcomes(cells), self.catalog, self._plain_outcomes)

    def run(self, selection: Selection) -> list[Outcome]:
        found = self.for_each_backend(selection.backends, lambda name: self.outcomes(self.cells_of(selection, name)))
        return [outcome for outcomes in found for outcome in outcomes]

    def for_each_backend(self, backends: Sequence[str], work: Callable[[str], _T]) -> list[_T]:
        """Do the work for all at once, so that no backend waits for another's import."""
        results: dict[str, Any] = {}
        errors: list[Exception] = []

        def attempt(name: str) -> None:
            try:
                results[name] = work(name)
            except Exception as error:
                errors.append(error)

        slowest_first = sorted(backends, key=lambda name: -sum(BACKENDS[name].import_seconds.values()))
        threads = [threading.Thread(target=attempt, args=(name,), daemon=True) for name in slowest_first]
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(0.2)
        if errors:
            raise errors[0]
        return [results[name] for name in backends]
