"""What is sent to a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

from probes.api import wire

T = TypeVar("T")
P = ParamSpec("P")


class Call(Generic[T]):
    """A function of ``probes``, or a method of one of its objects, with arguments that mypy has checked."""

    def __init__(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._function: Callable[..., T] = function
        self._args, self._kwargs = args, kwargs

    def encoded(self) -> Any:
        function = self._function
        owner = function.__self__ if isinstance(function, MethodType) else function.__module__
        return wire.encode([owner, function.__name__, list(self._args), self._kwargs])


@dataclass(frozen=True)
class Job(Generic[T]):
    """A call in a worker that has imported ``backend``."""

    backend: str
    call: Call[T]
    #: Run in a new process that ends with the job, as a large model should.
    fresh: bool = False
    #: A rough guess, used only to schedule.
    seconds: float = 0.0
