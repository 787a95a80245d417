"""Import a backend once, quickly and without telemetry, and describe it."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from probes.backends import BACKENDS
from probes.backends.spec import Device
from probes.outcome import UNAVAILABLE
from probes.stages import Stopped, message_of

_loaded: set[str] = set()


def switch_off_telemetry() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for spec in BACKENDS.values():
        os.environ.update(spec.environment)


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


def load(backend: str) -> None:
    if backend in _loaded:
        return
    spec = BACKENDS[backend]
    for needed in spec.needs:
        require(needed, spec.title)
    try:
        with _without_collection(), hidden(spec.hidden_at_import):
            spec.part("devices")
            spec.part("ops")
    except (Exception, SystemExit) as error:
        raise Stopped(UNAVAILABLE, "load", message_of(error)) from error
    _loaded.add(backend)


def require(backend: str, user: str) -> None:
    """Load a backend on which ``user`` depends."""
    try:
        load(backend)
    except Stopped as stop:
        raise Stopped(UNAVAILABLE, "load", f"{user} needs {BACKENDS[backend].title}: {stop.message}") from stop


def examine(backend: str, device: Sequence[str]) -> Device:
    """The job that tries one listed device. Raises ``Stopped`` if it does not work."""
    devices = BACKENDS[backend].part("devices")
    return devices.examine(Device(*device)) if hasattr(devices, "examine") else Device(*device)


def _if_cpu_examined(backend: str, device: Device) -> Device:
    try:
        return examine(backend, device) if device.name == "cpu" else device
    except Stopped as stop:
        return device._replace(problem=stop.message)


def describe(backend: str) -> dict[str, Any]:
    """The job that finds a loaded backend's version, build and devices. It tries only the CPU."""
    spec = BACKENDS[backend]
    devices = spec.part("devices")
    return {
        "version": str(getattr(sys.modules[spec.module], "__version__", "")),
        "build": devices.compiled_for() if hasattr(devices, "compiled_for") else {},
        "devices": [_if_cpu_examined(backend, device) for device in devices.discover()],
    }
