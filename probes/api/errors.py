"""Tell a library's refusal from a bug of ours: only what is raised inside a stage is a refusal."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from probes.api.faults import Fault
from probes.api.outcome import Stage, Status

_MAX_MESSAGE = 1500
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NO_RESOURCES = re.compile(
    r"out of memory|MemoryError|bad.alloc|(can't|cannot|failed to) allocate|ALLOC_FAILED|no space left"
    r"|busy or unavailable",
    re.IGNORECASE,
)
#: Faults of the card or of its system, which say nothing of the op.
_DEVICE_FAULTS = "launch timed out|uncorrectable (ECC|NVLink) error|MPS client has been terminated"
_DEVICE_LOST = re.compile(
    "illegal (memory access|instruction)|device-side assert|launch failure|misaligned address|hardware stack error"
    "|invalid program counter|global/shared address space|(CUBLAS|CUDNN)_STATUS_EXECUTION_FAILED|" + _DEVICE_FAULTS
)
#: oneDNN could not generate a kernel's code. The message with "descriptor" only says that it has no such kernel.
_CODE_GENERATION_FAILED = re.compile("could not create a primitive(?! descriptor)")


def lacks_resources(message: str) -> bool:
    return bool(_NO_RESOURCES.search(message))


class BackendError(Exception):
    """A job ended without a result: a library refused, or its process died or hung."""

    def __init__(
        self, status: Status, stage: Stage | None, message: str, faults: Sequence[Fault] = (), transient: bool = False
    ) -> None:
        super().__init__(message)
        self.status, self.stage, self.message = status, stage, message
        #: The places in the model that are to blame, if they are known.
        self.faults = faults
        #: The next try may go otherwise, so this is not remembered.
        self.transient = transient or lacks_resources(message) or bool(re.search(_DEVICE_FAULTS, message))

    @property
    def spoils_process(self) -> bool:
        """After these errors CUDA fails every later call in the process, and oneDNN every later kernel."""
        return bool(_DEVICE_LOST.search(self.message) or _CODE_GENERATION_FAILED.search(self.message))

    @property
    def is_fatal(self) -> bool:
        """Its worker cannot go on."""
        return self.status is Status.CRASHED or self.spoils_process


def refusal(why: str) -> BackendError:
    """Of what the user gave, in our own words."""
    return BackendError(Status.UNSUPPORTED, "build", why)


def message_of(error: BaseException) -> str:
    """The exception as a traceback ends with it; a very long one loses its middle."""
    text = plain(f"{type(error).__name__}: {error}")
    if len(text) <= _MAX_MESSAGE:
        return text
    return f"{text[: _MAX_MESSAGE // 2]} [...] {text[-_MAX_MESSAGE // 2 :]}"


def plain(text: str) -> str:
    return _COLOUR.sub("", text).replace("\0", "").strip()


@contextmanager
def stage(name: Stage) -> Iterator[None]:
    """Wrap calls into a backend."""
    try:
        yield
    except BackendError:
        raise
    except Exception as error:
        raise BackendError(Status.UNSUPPORTED, name, message_of(error)) from error


@contextmanager
def tolerating_refusal() -> Iterator[None]:
    """For a call that may fail. An error that spoils the process must still reach the pool."""
    try:
        yield
    except BackendError as error:
        if error.spoils_process:
            raise
