"""The result model: a cell, and what running it showed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from probes.modes import FORWARD


class Word(str, Enum):
    """A member of a closed set that users compare, print and store as a plain string."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class Status(Word):
    """How a cell or a path fared."""

    OK = "ok"
    EMULATED = "emulated"
    UNVERIFIED = "unverified"
    WRONG = "wrong"
    UNSUPPORTED = "unsupported"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    UNAVAILABLE = "unavailable"
    SKIPPED = "skipped"
    ERROR = "error"


class Basis(Word):
    """Where a verdict comes from."""

    RAN = "ran"
    #: It was measured on another machine.
    REPORTED = "reported"
    #: A library's own table says so.
    DECLARED = "declared"


#: Not known to be wrong, as far as this machine can tell.
RIGHT = (Status.OK, Status.EMULATED, Status.UNVERIFIED)
Stage = Literal["build", "convert", "load", "run", "compare"]
#: The op was tried and did not deliver, so a fallback is looked for.
FAILURES = (Status.WRONG, Status.UNSUPPORTED, Status.CRASHED, Status.TIMEOUT)
STATUSES = tuple(Status)
#: As ``runs_as``, these are a device that stood in for the one asked for, and no dtype.
ELSEWHERE = ("cpu", "cuda")
#: As ``runs_as``: torch.compile left the op to eager mode.
EAGER = "eager"


def works(status: Status, runs_as: str | None, native: bool = False) -> bool:
    """The rule behind every gate: ok, or emulated in another dtype on the device asked for."""
    return status == Status.OK or (not native and status == Status.EMULATED and runs_as not in ELSEWHERE)


def id_matches(cell_id: str, glob: str) -> bool:
    """A glob that names no mode takes every one."""
    plain, _, mode = cell_id.partition("@")
    return fnmatchcase(f"{plain}@{mode or FORWARD}" if "@" in glob else plain, glob)


class Cell(NamedTuple):
    """A probe on one backend, device and dtype. ``variant`` names another way to compute it, and ``mode`` to run it."""

    backend: str
    device: str
    dtype: str
    op: str
    variant: str = ""
    mode: str = ""

    @property
    def id(self) -> str:
        plain = f"{self.backend}/{self.device}/{self.dtype}/{self.op}"
        return plain + (f"#{self.variant}" if self.variant else "") + (f"@{self.mode}" if self.mode else "")

    @classmethod
    def from_id(cls, cell_id: str) -> Cell:
        plain, _, mode = cell_id.partition("@")
        path, _, variant = plain.partition("#")
        backend, device, dtype, op = path.split("/")
        return cls(backend, device, dtype, op, variant, mode)

    @property
    def label(self) -> str:
        """Its row in a grid."""
        return f"{self.op}@{self.mode}" if self.mode else self.op


class Fallback(NamedTuple):
    """Another way to the same result. It is ``verified`` if it was run and matched the reference."""

    summary: str
    verified: bool
    cell: str = ""


@dataclass(frozen=True)
class Outcome:
    """What running a cell showed. It is true if the cell works."""

    cell: Cell
    status: Status
    stage: Stage | None = None
    message: str = ""
    runs_as: str | None = None
    error: float | None = None
    fallback: Fallback | None = None
    cached: bool = False
    basis: Basis = Basis.RAN

    def works(self, native: bool = False) -> bool:
        return works(self.status, self.runs_as, native)

    def __bool__(self) -> bool:
        return self.works()

    def to_json(self) -> dict[str, Any]:
        cell = {"id": self.cell.id, **dict(zip(("backend", "device", "dtype", "op"), self.cell))}
        cell["mode"] = self.cell.mode or FORWARD
        found = {name: getattr(self, name) for name in ("status", "stage", "message", "runs_as", "error")}
        fallback = self.fallback and self.fallback._asdict()
        return {**cell, **found, "fallback": fallback, "cached": self.cached, "basis": self.basis}


def mostly_emulated(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Those that are emulated, if half of all or more are."""
    emulated = [one for one in outcomes if one.status is Status.EMULATED]
    return emulated if 2 * len(emulated) >= len(outcomes) else []
