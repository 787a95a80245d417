"""One stack, with its cache and its workers. Nothing starts until a result is not in the cache."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from matrix import cache, machine, stack
from matrix.catalog import Catalog
from matrix.environment import BackendInfo, Environment
from matrix.fallbacks import with_fallbacks
from matrix.jobs import Reply, Request
from matrix.selection import Selection
from probes.backends import BACKENDS
from probes.backends.spec import Device
from probes.outcome import UNAVAILABLE, Cell, Outcome

if TYPE_CHECKING:
    from matrix.pool import Pool
    from matrix.tempdir import TempDir

_T = TypeVar("_T")
_L = TypeVar("_L", bound="Lab")


class Progress(Protocol):
    def expect(self, label: str, count: int) -> None: ...

    def advance(self, label: str) -> None: ...


class Settings(NamedTuple):
    python: str | None = None
    use_cache: bool = True
    jobs: int | None = None
    timeout: float = 60.0


class Lab:
    def __init__(self, settings: Settings = Settings(), progress: Progress | None = None) -> None:  # noqa: B008
        self.settings = settings
        self.stack = stack.examine(settings.python)
        self.machine = machine.examine()
        self._progress = progress
        self._key = cache.stack_key(self.stack, self.machine) if settings.use_cache else None
        self._shelves: dict[str, cache.Shelf] = {}
        self._backends: dict[str, BackendInfo] = {}
        #: Results that hold for this run only.
        self._passing: dict[str, Reply] = {}
        self._lock = threading.RLock()
        self._pool: Pool | None = None
        self._temp: TempDir | None = None
        self._closed = False

    def __enter__(self: _L) -> _L:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for resource in (self._pool, self._temp):
                if resource:
                    resource.close()
            for shelf in self._shelves.values():
                shelf.save()

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.settings.use_cache)

    @property
    def jobs(self) -> int:
        return self.settings.jobs or min(machine.cores(), 8)

    def warm(self, backends: Sequence[str], workers: int = 1, needed: bool = False) -> None:
        """Have workers import these backends while this process does other work.

        Unless it is ``needed`` anyway, a backend that has cached results is left alone.
        """
        present = [name for name in backends if name in BACKENDS and self.stack.has(name)]
        cold = [name for name in present if needed or not self._shelf(name).stored]
        # Work that is said to be this long gets a worker of its own.
        seconds = float("inf") if workers > 1 else 0.0
        requests = [Request(name, "probes.backends.loading:load", {"backend": name}, seconds=seconds) for name in cold]

        def work() -> None:
            with suppress(InterruptedError):
                self._started_pool().map(requests * workers)

        if requests:
            threading.Thread(target=work, daemon=True).start()

    @property
    def environment(self) -> Environment:
        return Environment(
            self.stack, self.machine, {name: self._backends[name] for name in BACKENDS if name in self._backends}
        )

    @property
    def folder(self) -> str:
        """For files that travel to workers. It goes when the lab closes."""
        from matrix.tempdir import TempDir

        with self._lock:
            if self._closed:
                raise InterruptedError("the lab was closed")
            self._temp = self._temp or TempDir()
            return self._temp.path

    def _started_pool(self) -> Pool:
        from matrix.pool import Pool

        with self._lock:
            self._pool = self._pool or Pool(self.stack.command, self.folder, self.jobs, self.settings.timeout)
            return self._pool

    def submit(self, requests: Sequence[Request], label: str = "") -> list[Reply]:
        """Run jobs in workers, and remember nothing."""
        if not requests:
            return []
        if not self._progress:
            return self._started_pool().map(requests)
        label = label or BACKENDS[requests[0].backend].title
        self._progress.expect(label, len(requests))
        return self._started_pool().map(requests, partial(self._progress.advance, label))

    def _shelf(self, backend: str) -> cache.Shelf:
        with self._lock:
            if backend not in self._shelves:
                self._shelves[backend] = cache.Shelf(self._key and f"{backend}-{self._key}")
            return self._shelves[backend]

    def remembered(self, requests: dict[str, Request]) -> dict[str, Reply]:
        """Run the jobs whose keys have no reply yet."""
        shelves = {name: self._shelf(name) for name in {request.backend for request in requests.values()}}
        known = {key: shelves[request.backend].get(key) or self._passing.get(key) for key, request in requests.items()}
        missing = [key for key, reply in known.items() if reply is None]
        for key, reply in zip(missing, self.submit([requests[key] for key in missing]), strict=True):
            known[key] = reply
            with self._lock:
                (self._passing if reply.transient else shelves[requests[key].backend].added)[key] = reply
        return {key: Reply(*reply) for key, reply in known.items() if reply}

    def backend(self, name: str) -> BackendInfo:
        if name not in self._backends:
            self._backends[name] = self._describe(name)
        return self._backends[name]

    def _describe(self, name: str) -> BackendInfo:
        spec = BACKENDS[name]
        if not self.stack.has(name):
            return BackendInfo(False, problem=f"{spec.module} is not installed")
        version = next(filter(None, map(self.stack.packages.get, spec.distributions)), "")
        if lacking := [BACKENDS[needed].title for needed in spec.needs if not self.stack.has(needed)]:
            return BackendInfo(True, version, f"needs {lacking[0]}, which is not installed")
        (reply,) = self.remembered(
            {name: Request(name, "probes.backends.loading:describe", {"backend": name})}
        ).values()
        if reply.status:
            return BackendInfo(True, version, reply.message)
        # The module's own version says which build it is, such as +cpu.
        version = reply.value["version"] if reply.value["version"].startswith(f"{version}+") or not version else version
        devices = tuple(self._examined(name, Device(*device)) for device in reply.value["devices"])
        return BackendInfo(True, version, "", devices, reply.value["build"])

    def _examined(self, backend: str, device: Device) -> Device:
        """In a job of its own, so that an accelerator that crashes or is full for now costs nothing else."""
        if device.name == "cpu":
            return device
        request = Request(backend, "probes.backends.loading:examine", {"backend": backend, "device": device})
        (reply,) = self.remembered({f"device {backend}/{device.name}": request}).values()
        return device._replace(problem=reply.message) if reply.status else Device(*reply.value)

    def _outcome(self, cell: Cell, reply: Reply | None) -> Outcome:
        if reply is None:
            return Outcome(cell, UNAVAILABLE, "load", self.backend(cell.backend).why_unavailable(cell.device))
        cached = cell.id in self._shelves[cell.backend].stored
        if reply.status:
            return Outcome(cell, reply.status, reply.stage, reply.message, cached=cached)
        status, stage, message, runs_as, error = reply.value
        return Outcome(cell, status, stage, message, runs_as, error, cached=cached)

    def _plain_outcomes(self, cells: Sequence[Cell]) -> list[Outcome]:
        usable = {
            place for place in {cell[:2] for cell in cells} if not self.backend(place[0]).why_unavailable(place[1])
        }
        replies = self.remembered(
            {
                cell.id: Request(
                    cell.backend, "probes.cell:job", {"cell": cell}, seconds=BACKENDS[cell.backend].cell_seconds
                )
                for cell in cells
                if cell[:2] in usable
            }
        )
        return [self._outcome(cell, replies.get(cell.id)) for cell in cells]

    def outcomes(self, cells: Sequence[Cell]) -> list[Outcome]:
        """Run the cells, and the alternatives of those that fail."""
        return with_fallbacks(self._plain_outcomes(cells), self.catalog, self._plain_outcomes)

    def cells_of(self, selection: Selection, backend: str) -> list[Cell]:
        listed = [device.name for device in self.backend(backend).devices]
        return selection.cells(backend, listed or ["cpu"])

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
