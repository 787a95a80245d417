"""Run a function of ``probes`` where it belongs: in a worker, or in this process."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from matrix.jobs import Call, Job, P, T
from probes.api.jobs import Reply, answer


class Isolation(Enum):
    SHARED_WORKER = auto()
    #: It ends with the job, and gives all its memory back.
    FRESH_WORKER = auto()
    #: For objects that live here, and so cannot travel. A crash is not contained.
    THIS_PROCESS = auto()


class Executor(NamedTuple):
    """Runs typed jobs for one backend. ``Session.executor`` makes one."""

    submit: Callable[[Sequence[Job[Any]]], list[Reply[Any]]]
    backend: str
    isolation: Isolation

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Raises ``BackendError`` if the library refuses, or if its process dies or hangs."""
        if self.isolation is Isolation.THIS_PROCESS:
            from probes.runtime.in_process import as_worker

            with as_worker():
                return answer(partial(function, *args, **kwargs)).result()
        job = Job(self.backend, Call(function, *args, **kwargs), fresh=self.isolation is Isolation.FRESH_WORKER)
        reply: Reply[T] = self.submit([job])[0]
        return reply.result()
