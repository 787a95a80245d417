"""Core ML: gaps in the converter, its limits, its native parts, and mixed-bit recipes."""

from doctor.diagnosis.logs.kind import USUAL, Named, Rules
from doctor.diagnosis.logs.sightings import Values
from matrix.atlas import parse_version

#: No lossy model comes near it, so a higher PSNR is that of equal outputs.
_IDENTICAL_DB = 150


def _is_unreachable(values: Values) -> bool:
    return "number" not in values or _IDENTICAL_DB <= parse_version(values["number"])[0] < 1000


RULES = {
    "coreml-lacks-op": Rules(cells=lambda sighting: [Named("coreml", "cpu", USUAL, sighting.values["op"])]),
    "self-psnr-thresholds": Rules(when=_is_unreachable),
}
