"""What torch's two ONNX exporters refuse."""

from doctor.diagnosis.logs.kind import Rules
from doctor.diagnosis.logs.sightings import Problem
from matrix.atlas import parse_version


def _highest_opset(problem: Problem) -> dict[str, str]:
    return {"command": f"torch.onnx.export(..., opset_version={max(problem.all('limit'), key=parse_version)})"}


RULES = {
    "export-opset-too-low": Rules(refine=_highest_opset),
}
