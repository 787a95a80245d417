"""What the user asks of an optimization, and what a search is given."""

import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from doctor.evaluation.criteria import Criteria, Gate, gate_of
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.output import OutputFolder
from matrix.selection import Filters
from matrix.target_machine import TargetMachine


class Budget(NamedTuple):
    """How long a search may take."""

    seconds: float
    #: By ``time.monotonic``.
    began: float

    @property
    def is_spent(self) -> bool:
        return time.monotonic() - self.began > self.seconds


class Goal(NamedTuple):
    aim: Literal["speed", "size"] = "speed"
    #: None if the user named no level.
    fidelity: str | float | None = None
    #: Core ML only: the average bits for a weight, and the oldest system to run on.
    bits: float | None = None
    oldest_os: str | None = None
    dry_run: bool = False
    #: The seconds after which no further candidate is built.
    budget: float | None = None
    #: The samples in the result are the user's own inputs, and not made-up ones.
    keeps_inputs: bool = False
    #: The machine that ``--for`` names.
    machine: TargetMachine | None = None

    @property
    def gate(self) -> Gate | None:
        """A budget of bits brings no gate by itself."""
        return None if self.bits and self.fidelity is None else gate_of(self.fidelity)

    @property
    def needs_palettes(self) -> bool:
        return bool(self.bits) or self.fidelity is not None

    def to_json(self, criteria: Criteria) -> dict[str, Any]:
        gate = self.gate._asdict() if self.gate and not criteria.drop_replaces_gate else dict.fromkeys(Gate._fields)
        metric = criteria.metric and ":".join(criteria.metric)
        return {"aim": self.aim, "bits": self.bits, **gate, "max_drop": criteria.max_drop, "metric": metric}


class Problem(NamedTuple):
    """One model to optimize."""

    evaluator: Evaluator
    goal: Goal
    filters: Filters
    #: An empty folder for the result. It is moved to the user's place later, if all went well.
    folder: str
    #: Shows a line of progress.
    say: Callable[[str], None]
    budget: Budget

    @property
    def output(self) -> OutputFolder:
        goal, made_for = self.goal, self.goal.machine.to_json() if self.goal.machine else None
        return OutputFolder(
            self.folder, self.evaluator, goal.to_json(self.evaluator.criteria), goal.keeps_inputs, made_for
        )
