"""What goes into the optimization of one model, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from doctor.models.opened import Opened
from doctor.optimizing.goal import Goal
from doctor.optimizing.samples import Samples
from doctor.report import Finding, Path
from matrix.lab import Lab
from matrix.selection import Filters
from probes.outcome import Outcome


class Job(NamedTuple):
    lab: Lab
    model: Opened
    samples: Samples
    goal: Goal
    filters: Filters
    logits: Sequence[str]
    #: An empty folder for the result. It is moved to the user's place later, if all went well.
    folder: str
    #: Shows a line of progress.
    say: Callable[[str], None]


class Result(NamedTuple):
    #: It follows the model's name: "is 2.1x as fast with ...".
    verdict: str
    paths: Sequence[Path] = ()
    #: If there is one, the job's folder is whole and verified.
    chosen: Path | None = None
    findings: Sequence[Finding] = ()
    cells: Sequence[Outcome] = ()
    notes: Sequence[str] = ()
    #: What was changed in the model or its converter, with the nodes that it was done to.
    repairs: Sequence[tuple[str, Sequence[str]]] = ()
