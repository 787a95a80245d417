"""One worker process, seen from the outside."""

from __future__ import annotations

import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from matrix.jobs import Call
from matrix.stack import launcher
from probes.api import wire
from probes.api.errors import BackendError, plain
from probes.api.jobs import Reply
from probes.api.outcome import Status
from probes.protocol import MARK, PROGRESS

_LOG_TAIL = 4096


def _how_it_ended(code: int) -> str:
    if code < 0:
        with suppress(ValueError):
            return f"{signal.Signals(-code).name}: {signal.strsignal(-code)}"
    return f"exit status {code:#x}" if code > 255 else f"exit status {code}"


class Process:
    """``folder`` becomes its temporary folder. ``say`` gets what a job tells of its progress."""

    def __init__(self, python: str, folder: str, say: Callable[[str], None], variables: Mapping[str, str]) -> None:
        self._say = say
        self._log = tempfile.TemporaryFile("a+b", dir=folder)  # noqa: SIM115
        environment = {**os.environ, "PYTHONIOENCODING": "utf-8", **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), folder)}
        environment.update(variables)
        self._child = subprocess.Popen(
            launcher(python, "worker"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            # In a group of its own: Ctrl-C goes to the pool alone, and a kill reaches its children.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._answers: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._stopping = threading.Lock()
        self.alive = True
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._child.stdout
        with self._child.stdout as lines:
            for line in lines:
                if line.startswith((MARK, PROGRESS)):
                    self._answers.put(line)
        self._answers.put(None)

    def run(self, calls: Sequence[Call[Any]], timeout: float) -> Iterator[Reply[Any]]:
        """A reply for each job in turn. If the process ends, that job's reply is the last."""
        assert self._child.stdin
        with suppress(OSError, ValueError):  # a dead worker shows in the answers
            self._child.stdin.write(json.dumps([call.encoded() for call in calls]).encode() + b"\n")
            self._child.stdin.flush()
        for _ in calls:
            reply = self._next_reply(timeout)
            if reply.error and reply.error.spoils_process:
                self.stop()
            yield reply
            if not self.alive:
                return

    def _next_reply(self, timeout: float) -> Reply[Any]:
        try:
            while (line := self._answers.get(timeout=min(timeout, threading.TIMEOUT_MAX)) or b"").startswith(PROGRESS):
                with suppress(ValueError):  # it died in the middle of the line
                    self._say(json.loads(line[len(PROGRESS) :]))
        except queue.Empty:
            self.stop()
            return Reply(error=BackendError(Status.TIMEOUT, None, f"no answer in {timeout:g} s", transient=True))
        return wire.decode(json.loads(line[len(MARK) :])) if line.endswith(b"\n") else self._crash_report()

    def _crash_report(self) -> Reply[Any]:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout=5)
        log_tail = self._log_tail()
        self.stop()
        code = self._child.returncode
        # SIGKILL and SIGTERM come from outside, and say nothing of the op.
        why = _how_it_ended(code) + (", as when memory runs out" if code == -9 else "")
        return Reply(
            error=BackendError(Status.CRASHED, None, f"the process died ({why}){log_tail}", (), code in (-9, -15))
        )

    def _log_tail(self) -> str:
        with suppress(OSError, ValueError):
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_TAIL, 0))
            lines = plain(self._log.read().decode(errors="replace")).splitlines()
            fatal = [number for number, line in enumerate(lines) if line.startswith(("Fatal Python", "Windows fatal"))]
            # With a stack dump, its top frame names the call that died; without one, the end tells most.
            frames = re.findall(r'([^/\\"]+)", line \d+ in (\S+)', "\n".join(lines[fatal[-1] :])) if fatal else []
            telling = [f"in {function} of {file}" for file, function in frames[:1]] if fatal else lines[-2:]
            return "".join(f"\n{line.strip()[:300]}" for line in telling)
        return ""

    def stop(self) -> None:
        with self._stopping:
            if not self.alive:
                return
            self.alive = False
            if sys.platform != "win32":
                with suppress(OSError):
                    os.killpg(self._child.pid, signal.SIGKILL)
            self._child.kill()
            self._child.wait()
            assert self._child.stdin
            with suppress(OSError):
                self._child.stdin.close()
            self._log.close()
