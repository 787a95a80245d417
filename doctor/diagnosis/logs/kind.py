"""The record that describes a kind of error."""

import re
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from doctor.diagnosis.logs.clues import Clue
from doctor.diagnosis.logs.sightings import Problem, Sighting, Values
from doctor.diagnosis.logs.tracebacks import Frame, has_frame
from doctor.diagnosis.releases import Advice

#: The texts of a finding.
TEXT_FIELDS = ("title", "cause", "fix", "command", "guess")
#: Stands for a dtype where the fault does not depend on it.
USUAL = "usual"


class Depth(IntEnum):
    """A fault of the installation causes others, and a symptom follows from them. A step only says where."""

    INSTALL = 0
    FAULT = 1
    SYMPTOM = 2
    STEP = 3


class Named(NamedTuple):
    """A cell as a message names it: with the library's own word for the op, and maybe no dtype."""

    backend: str
    device: str
    dtype: str
    op: str
    #: The form from which the backend converts it, if the message tells.
    route: str = ""


class Conditions(NamedTuple):
    values: Values
    near: Sequence[str]
    frames: Sequence[str]
    in_own_code: bool

    def match_values(self, values: Values) -> bool:
        return all(re.search(pattern, values.get(name, "")) for name, pattern in self.values.items())

    def match_near(self, around: str) -> bool:
        return all(re.search(pattern, around) for pattern in self.near)

    def match_frames(self, frames: Sequence[Frame]) -> bool:
        if self.in_own_code and not (frames and frames[-1].is_users):
            return False
        return not self.frames or has_frame(frames, self.frames)

    def match(self, sighting: Sighting) -> bool:
        return (
            self.match_values(sighting.values)
            and self.match_near(sighting.around)
            and self.match_frames(sighting.frames)
        )


class Case(NamedTuple):
    conditions: Conditions
    texts: Mapping[str, str]


class Rules(NamedTuple):
    """What takes code to say about a kind."""

    #: A further test of a message's values.
    when: Callable[[Values], object] | None = None
    #: It shows in clues alone, given the ids of the kinds that were seen.
    inferred: Callable[[Mapping[str, Clue], Sequence[str]], Sequence[Clue]] | None = None
    cells: Callable[[Sighting], Sequence[Named]] | None = None
    #: What the atlas says of ONNX Runtime's releases, where no cell does.
    runtime: Callable[[Problem], Advice] | None = None
    #: Gives the texts that depend on more than the message's values.
    refine: Callable[[Problem], dict[str, str]] | None = None


class Kind(NamedTuple):
    """An entry of the catalogue, whose schema describes the fields."""

    id: str
    texts: Mapping[str, str]
    #: Each with the conditions on a message that has it.
    wordings: Mapping[str, Conditions]
    unless: str
    depth: Depth
    step_frames: Sequence[str]
    on_import: bool
    explains: Sequence[str]
    cases: Sequence[Case]
    rules: Rules


def step_of(frames: Sequence[Frame], kinds: Sequence[Kind]) -> Kind | None:
    importing = [frame for frame in frames[-1:] if frame.function == "<module>" and not frame.is_users]
    return next((kind for kind in kinds if has_frame(importing if kind.on_import else frames, kind.step_frames)), None)
