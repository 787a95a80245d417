"""What goes to a worker, and what comes back."""

from __future__ import annotations

from typing import Any, NamedTuple


class Request(NamedTuple):
    """A call of ``job``, a ``module:function`` in ``probes``, once ``backend`` has been imported."""

    backend: str
    job: str
    arguments: dict[str, Any]
    #: Run in a new process that ends with the job, as a large model should.
    fresh: bool = False
    #: A rough guess, used only to schedule.
    seconds: float = 0.0


class Reply(NamedTuple):
    """``value`` if the job returned. Otherwise ``status`` says how it ended."""

    value: Any = None
    status: str | None = None
    stage: str | None = None
    message: str = ""
    transient: bool = False
    spoils_process: bool = False
