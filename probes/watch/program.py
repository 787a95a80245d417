"""The watched program, as its hooks see it: how to report, how to wrap a function, and how to stand aside."""

from __future__ import annotations

import functools
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, Callable, NoReturn

from probes.api.errors import message_of
from probes.api.faults import Fault, SourceLine
from probes.api.jobs import reply_to
from probes.runtime import user_code
from probes.watch import events, mailbox


class _Pauses(threading.local):
    depth = 0


class Program:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.config: events.WatchConfig = mailbox.read(os.path.join(folder, events.CONFIG))
        self._pauses = _Pauses()
        #: What each library's watcher does while it stands aside, in a new thread, and when the process ends.
        self.on_pause: list[Callable[[], AbstractContextManager[None]]] = []
        self.in_threads: list[Callable[[], AbstractContextManager[None]]] = []
        self.at_end: list[Callable[[], None]] = []

    def emit(self, event: object) -> None:
        with suppress(OSError):  # a daemon has outlived the command
            mailbox.post(self.folder, event)

    def _is_watched(self) -> bool:
        try:
            if os.name == "posix":
                os.kill(self.config.pid, 0)
        except OSError:
            return False
        return os.path.isdir(self.folder)

    def ask(self, question: object) -> Any:
        channel = mailbox.post(self.folder, question)
        while isinstance(answer := channel.receive(self._is_watched), events.RemoteCall):
            from probes.runtime.in_process import as_worker

            with as_worker():
                reply = reply_to(json.loads(answer.call))
            channel.send(reply)
        return answer

    def new_file(self) -> str:
        """A place for a model that the command is to read."""
        return os.path.join(tempfile.mkdtemp(dir=self.folder), "model.onnx")

    def as_file(self, model: bytes | str | os.PathLike[str]) -> str:
        if not isinstance(model, bytes):
            return os.path.abspath(model)
        with open(path := self.new_file(), "wb") as file:
            file.write(model)
        return path

    def finish(self) -> None:
        for action in self.at_end:
            action()

    def stop(self) -> NoReturn:
        """The command ends the process. An exception would run the program's handlers, which save checkpoints."""
        self.finish()
        self.emit(events.StepLimitReached())
        while self._is_watched():
            time.sleep(10 * mailbox.POLL_SECONDS)
        os._exit(1)

    def user_lines(self, lines: Iterable[SourceLine]) -> tuple[SourceLine, ...]:
        """Lines of installed packages and of launchers count only where the program has no others."""
        real = [one for one in lines if not one.file.startswith("<") or one.file in ("<string>", "<stdin>")]
        scripts = [one for one in real if not user_code.is_installed(one.file)]
        own = [one for one in scripts if one.file.endswith(".py")]
        return user_code.as_typed(own or scripts or real, self.config.folder)

    def lines(self, frame: FrameType | None = None) -> tuple[SourceLine, ...]:
        return self.user_lines(user_code.lines_in(user_code.stack_from(frame or sys._getframe())))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """In this thread, nothing is watched."""
        with ExitStack() as undo:
            for pause in self.on_pause:
                undo.enter_context(pause())
            self._pauses.depth += 1
            try:
                yield
            finally:
                self._pauses.depth -= 1

    def note_unexamined(self, what: str, error: Exception) -> None:
        self.emit(events.FaultFound(Fault("not-examined", f"{what}: {message_of(error)}", where=self.lines())))

    @contextmanager
    def examining(self, what: str) -> Iterator[None]:
        """For a long check of ours. If it fails, the program goes on."""
        self.emit(events.Examining(True))
        try:
            with self.paused():
                yield
        except Exception as error:
            self.note_unexamined(what, error)
        finally:
            self.emit(events.Examining(False))

    def wrapped(self, original: Any, around: Callable[..., Any]) -> Any:
        """``around`` gets the original and then its arguments."""

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if self._pauses.depth else around(original, *args, **kwargs)

        return wrapper

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """If this release has it. A module's function is replaced wherever its package has imported it."""
        if (original := vars(owner).get(name)) is None:
            return
        package = "" if isinstance(owner, type) else owner.__name__.partition(".")[0]
        modules = [module for key, module in list(sys.modules.items()) if key.partition(".")[0] == package]
        wrapper = self.wrapped(original, around)
        for holder in (owner, *modules):
            if getattr(holder, "__dict__", {}).get(name) is original:
                setattr(holder, name, wrapper)

    def unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.paused():
            return function(*args, **kwargs)
