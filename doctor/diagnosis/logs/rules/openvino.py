"""OpenVINO: gaps in its converters, its default precision, and its plugins."""

from doctor.diagnosis.logs.kind import USUAL, Named, Rules
from doctor.diagnosis.logs.sightings import Sighting


def _cells(sighting: Sighting) -> list[Named]:
    """An op of torch's is also tried through ONNX, which is the usual way round."""
    ops = [op.strip() for op in sighting.values.get("ops", sighting.values.get("op", "")).split(",")]
    routes = [(op, route) for op in ops for route in (("torch", "") if "::" in op else ("",))]
    return [Named("openvino", "cpu", USUAL, op, route) for op, route in routes]


RULES = {
    "openvino-lacks-op": Rules(cells=_cells),
}
