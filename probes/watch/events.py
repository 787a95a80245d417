"""What a watched process tells the command, and what the command has told it."""

from __future__ import annotations

from typing import Any, NamedTuple

from probes.api.faults import Fault, SourceLine
from probes.api.models import LiveModel

#: It holds the folder that the two share, and marks every process of the program.
VARIABLE = "OPTDOCTOR_WATCH"
CONFIG = "config.json"


class OtherMachine(NamedTuple):
    """The machine that ``--for`` names. With it, each new ``OpUse`` is an event too."""

    name: str
    #: torch's kind of device there.
    device: str
    has_bfloat16: bool


class WatchConfig(NamedTuple):
    #: The command's process, and the folder that the program started in.
    pid: int
    folder: str
    #: After how many optimizer steps the program has shown enough, if ever.
    steps: int | None
    fix: bool
    has_gpu: bool
    other_machine: OtherMachine | None = None


class Started(NamedTuple):
    executable: str


class NotFound(NamedTuple):
    """Python was to run a script or a module that is not there."""

    name: str


class Watching(NamedTuple):
    """The process has imported a library that is watched."""

    library: str


class FaultFound(NamedTuple):
    fault: Fault


class NonFiniteSent(NamedTuple):
    """A worker has made NaN or infinity in a batch. It is a fault if that does harm where it arrives."""

    fault: Fault


class Repaired(NamedTuple):
    """What was done to get past a finding that is no ``Fault``."""

    summary: str
    where: tuple[SourceLine, ...]


class Stepped(NamedTuple):
    steps: int


class StepLimitReached(NamedTuple):
    """The process has taken its steps, and waits to be ended."""


class Examining(NamedTuple):
    """While a check of ours runs, the program's clock stands still."""

    is_busy: bool


class AskedForGpu(NamedTuple):
    """torch has told the program that there is none. ``by_own_code`` if no library asked for it."""

    where: tuple[SourceLine, ...]
    by_own_code: bool


class Calibrating(NamedTuple):
    #: An ``Examination``, whose module needs numpy.
    examination: Any
    where: tuple[SourceLine, ...]


class Uncaught(NamedTuple):
    traceback: str
    message: str
    where: tuple[SourceLine, ...]
    #: The call that raised it, with its operands.
    seen: str
    #: It ended a process's main program, which its parent may have expected.
    is_main: bool
    #: It only says that another process has failed.
    is_about_a_child: bool
    #: A finding already tells its cause.
    is_told: bool


class Exported(NamedTuple):
    """A question. Until it is answered, the process runs the command's jobs on ``model``."""

    file: str
    name: str
    model: LiveModel
    where: tuple[SourceLine, ...]


class DidNotLoad(NamedTuple):
    """A question, whose answer is a ``LoadDiagnosis``."""

    file: str
    device: str
    where: tuple[SourceLine, ...]


class LoadDiagnosis(NamedTuple):
    are_known: bool = False
    #: A repaired model that was verified, if there is one.
    repaired: str = ""


class RemoteCall(NamedTuple):
    """In place of an answer: an encoded call, as JSON."""

    call: str
