"""A saved package, and the jobs that are run on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from doctor.optimizing.track import Pair, value_of
from matrix.jobs import Request
from matrix.lab import Lab
from probes.models.fidelity import Fidelity


def ask(lab: Lab, job: str, label: str, **arguments: Any) -> Any:
    """Raises ``Failed`` if the job does."""
    return value_of(lab.submit([Request("coreml", f"probes.backends.coreml.{job}", arguments)], label)[0])


class Package(NamedTuple):
    path: str
    inputs: Sequence[str]
    outputs: Sequence[str]

    def replayed(
        self, lab: Lab, pairs: Sequence[Pair], logits: Sequence[str], recipe: Mapping[str, int] | None = None
    ) -> Fidelity:
        """In float32 arithmetic, with its stored weights or those that the recipe would store."""
        arguments = {"package": self._asdict(), "pairs": pairs, "logits": logits, "recipe": recipe or {}}
        return Fidelity(*ask(lab, "measuring:judge", "Measuring", **arguments))
