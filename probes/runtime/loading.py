"""Import a backend once, quickly and without telemetry, and describe it."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from probes.api.backend import Backend, Device
from probes.api.errors import BackendError, message_of
from probes.api.outcome import Status
from probes.backends import BACKENDS

_loaded: set[str] = set()


def send_nothing() -> None:
    """No telemetry. And for a model with no safetensors, transformers would start a bot on the hub that converts it."""
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DISABLE_SAFETENSORS_CONVERSION="1")
    for backend in BACKENDS.values():
        os.environ.update(backend.environment)


@contextmanager
def hidden(modules: tuple[str, ...]) -> Iterator[None]:
    """Keep a library from importing optional packages that are slow to load and of no use here."""
    absent = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]  # None makes an import fail
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


class _Deferred(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            raise AttributeError(name)
        return getattr(import_module(self.__name__), name)


@contextmanager
def deferred(module: str) -> Iterator[None]:
    """Put off a slow subpackage that a library imports and does not use, until somebody does use it."""
    stand_in = sys.modules.setdefault(module, _Deferred(module))
    try:
        yield
    finally:
        if isinstance(stand_in, _Deferred):
            del sys.modules[module]


@contextmanager
def _without_collection() -> Iterator[None]:
    """What an import makes lives on, and coremltools walks it all again for every conversion."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def load(name: str) -> None:
    if name in _loaded:
        return
    backend = BACKENDS[name]
    for needed in backend.needs:
        require(needed, backend.title)
    try:
        with _without_collection(), hidden(backend.hidden_at_import):
            backend.library()
    except (Exception, SystemExit) as error:
        raise BackendError(Status.UNAVAILABLE, "load", message_of(error)) from error
    _loaded.add(name)


def require(backend: str, user: str) -> None:
    """Load a backend on which ``user`` depends."""
    try:
        load(backend)
    except BackendError as error:
        raise BackendError(
            Status.UNAVAILABLE, "load", f"{user} needs {BACKENDS[backend].title}: {error.message}"
        ) from error


def release_devices() -> None:
    for name in _loaded:
        with suppress(Exception):  # a device that is lost has been told of by its job
            BACKENDS[name].library().release_devices()


def try_custom_ops(name: str) -> None:
    """Raises if the backend does not take a library that the user named."""
    BACKENDS[name].library().try_custom_ops()


def _if_cpu_examined(backend: Backend, device: Device) -> Device:
    try:
        return backend.examine(device) if device.name == "cpu" else device
    except BackendError as error:
        return device._replace(problem=error.message)


class LibraryInfo(NamedTuple):
    """What a backend's library says of itself."""

    version: str
    build: dict[str, str | None]
    devices: list[Device]


def describe(backend: Backend) -> LibraryInfo:
    """Of a backend that is loaded. It tries only the CPU."""
    version = str(getattr(sys.modules[backend.module], "__version__", ""))
    library = backend.library()
    return LibraryInfo(version, library.build_flags(), [_if_cpu_examined(backend, one) for one in library.discover()])
