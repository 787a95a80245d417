"""A job's answer, and how a call becomes one."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Callable, Generic, TypeVar, cast

from probes.api import wire
from probes.api.errors import BackendError
from probes.api.outcome import Status

T = TypeVar("T")
#: A worker puts its way to the pool here.
progress_listeners: list[Callable[[str], None]] = []


def report_progress(line: str) -> None:
    """For a person to read. It also shows that the job is not hung, so its time-out starts anew."""
    for listener in progress_listeners:
        listener(line)


@dataclass(frozen=True)
class Reply(Generic[T]):
    """What a job returned, or how it failed."""

    value: T | None = None
    error: BackendError | None = None

    def result(self) -> T:
        """Raises the job's error. A bug of ours is raised as ``RuntimeError``, so that no backend is blamed for it."""
        if self.error is None:
            return cast(T, self.value)
        raise RuntimeError(self.error.message) if self.error.status is Status.ERROR else self.error


def answer(call: Callable[[], T]) -> Reply[T]:
    try:
        return Reply(call())
    except BackendError as error:
        # A copy, because the traceback would keep the job's models alive.
        return Reply(error=BackendError(error.status, error.stage, error.message, error.faults, error.transient))
    except Exception:
        import traceback

        return Reply(error=BackendError(Status.ERROR, None, traceback.format_exc(), transient=True))


def reply_to(call: list[Any]) -> str:
    """Run an encoded call, and give its encoded reply as JSON."""

    def run() -> Any:
        owner, function, args, kwargs = wire.decode(call)
        return getattr(wire.module_named(owner) if isinstance(owner, str) else owner, function)(*args, **kwargs)

    reply = answer(run)
    encoded = answer(lambda: wire.encode(reply))  # a result that cannot travel is a bug to report too
    return json.dumps(wire.encode(encoded) if encoded.error else encoded.value)
