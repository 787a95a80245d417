"""What a log showed of one kind of error."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from doctor.diagnosis.logs.clues import Clue
from doctor.diagnosis.logs.tracebacks import Frame
from doctor.wording import some

Values = Mapping[str, str]


class Sighting(NamedTuple):
    values: Values
    line: int
    text: str
    #: The text around it, squeezed.
    around: str = ""
    #: The name of the file that it is about.
    model: str = ""
    #: Those of its traceback.
    frames: Sequence[Frame] = ()
    #: If not, the line only resembles a wording.
    is_exact: bool = True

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
