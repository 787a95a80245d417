"""Messages between the command and any number of processes, as files in one folder.

A pipe or a socket would not reach every process: launchers close descriptors, and forks share them.
"""

from __future__ import annotations

import itertools
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

from probes.api import wire

POLL_SECONDS = 0.02
_EVENT = ".event"
#: Some clocks tick only every few milliseconds.
_numbers = itertools.count()


def write(path: str, value: Any) -> None:
    """The file is whole from the moment it is there."""
    with open(f"{path}.draft", "w", encoding="ascii") as file:
        json.dump(wire.encode(value), file)
    os.replace(f"{path}.draft", path)


def read(path: str) -> Any:
    with open(path, encoding="ascii") as file:
        return wire.decode(json.load(file))


class Channel:
    """The turns that follow an event which is a question. The command has the first."""

    def __init__(self, path: str) -> None:
        self._path, self._turn = path, 0

    def _next(self) -> str:
        self._turn += 1
        return f"{self._path}.{self._turn}"

    def send(self, value: Any) -> None:
        write(self._next(), value)

    def receive(self, is_there: Callable[[], bool]) -> Any:
        """Raises ``EOFError`` once the other side is no longer there."""
        path = self._next()
        while not os.path.exists(path):
            if not is_there():
                raise EOFError("the other process has ended")
            time.sleep(POLL_SECONDS / 4)
        return read(path)


class Message(NamedTuple):
    pid: int
    event: Any
    channel: Channel


def post(folder: str, event: Any) -> Channel:
    path = os.path.join(folder, f"{time.time_ns():020}-{next(_numbers):09}-{os.getpid()}-{threading.get_ident()}")
    write(path + _EVENT, event)
    return Channel(path)


def collect(folder: str) -> Iterator[Message]:
    """Those that have come since the last time, oldest first."""
    for name in sorted(name for name in os.listdir(folder) if name.endswith(_EVENT)):
        path = os.path.join(folder, name)
        event = read(path)
        os.unlink(path)
        yield Message(int(name.split("-")[2]), event, Channel(path[: -len(_EVENT)]))
