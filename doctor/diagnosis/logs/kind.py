"""The record that describes a kind of error, and what a log showed of one."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from doctor.diagnosis.logs.clues import Clue
from doctor.diagnosis.releases import Advice
from doctor.wording import some

#: A fault of the installation causes others, and a symptom follows from them.
INSTALL, FAULT, SYMPTOM = range(3)
#: Stands for a dtype where the fault does not depend on it.
USUAL = "usual"
#: For ``unless``: the sentence says that the symptom is absent.
DENIED = r"((?<!openvi)no|nomore|nolonger|never|without|(without|not|nt)(get|see)?any)$"
Values = Mapping[str, str]


class Sighting(NamedTuple):
    values: Values
    line: int
    text: str
    #: The text around it, squeezed.
    around: str = ""
    #: The name of the file that it is about.
    model: str = ""

    @property
    def is_source(self) -> bool:
        """A traceback also shows code, which may raise something that was never raised."""
        return bool(re.match(r"[\s>\d-]*(raise |f?[\"'][^\"']*[\"'],?$)", self.text))


class Problem(NamedTuple):
    """The sightings of one kind, with all that the log says elsewhere."""

    sightings: Sequence[Sighting]
    clues: Mapping[str, Clue]

    def all(self, name: str) -> list[str]:
        found = [sighting.values[name] for sighting in self.sightings if name in sighting.values]
        if name == "model":
            return [sighting.model for sighting in self.sightings if sighting.model][:1]
        if name == "op":
            found += [op.strip() for ops in self.all("ops") for op in ops.split(",")]
        return list(dict.fromkeys(found))

    def one(self, name: str) -> str:
        return next(iter(self.all(name)), "") or (self.clues[name].value if name in self.clues else "")

    def near(self, pattern: str) -> bool:
        return any(re.search(pattern, sighting.around) for sighting in self.sightings)

    def fill(self, text: str) -> str:
        """``{name}`` is the values of that name, and ``{name|other}`` says what stands in for none."""
        return re.sub(
            r"\{([\w-]+)(?:\|([^{}]*))?\}",
            lambda hole: some(self.all(hole[1]), 5) or self.one(hole[1]) or hole[2] or "",
            text,
        )


class Named(NamedTuple):
    """A cell as a message names it: with the library's own word for the op, and maybe no dtype."""

    backend: str
    device: str
    dtype: str
    op: str
    #: The form from which the backend converts it, if the message tells.
    route: str = ""


class Kind(NamedTuple):
    """``title``, ``cause``, ``fix``, ``command`` and ``guess`` are filled from the problem."""

    id: str
    title: str
    cause: str
    fix: str
    #: Templates, as ``wordings`` describes them. A message belongs to the first kind that takes it.
    wordings: Sequence[str]
    command: str = ""
    #: What usually lies behind it, and the message does not show.
    guess: str = ""
    #: Patterns that must each be in the squeezed text around a wording that other software could also use.
    #: The first is a choice of plain words.
    near: Sequence[str] = ()
    #: A pattern that must not be in the squeezed text just before it.
    unless: str = ""
    #: A further test of a message's values.
    when: Callable[[Values], object] | None = None
    depth: int = FAULT
    #: Kinds that follow from this one. Their lines are shown under it.
    explains: Sequence[str] = ()
    #: It shows in clues alone, given the ids of the kinds that were seen.
    inferred: Callable[[Mapping[str, Clue], Sequence[str]], Sequence[Clue]] | None = None
    cells: Callable[[Sighting], Sequence[Named]] | None = None
    #: What the atlas says of ONNX Runtime's releases, where no cell does.
    runtime: Callable[[Problem], Advice] | None = None
    #: Gives the fields that depend on more than the message's values.
    refine: Callable[[Problem], dict[str, str]] | None = None
