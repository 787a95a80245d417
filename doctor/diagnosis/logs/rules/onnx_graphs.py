"""ONNX models that are invalid, too new or incomplete."""

import re
from collections.abc import Callable

from doctor.diagnosis import releases
from doctor.diagnosis.logs.kind import Rules
from doctor.diagnosis.logs.rules.onnxruntime import cells
from doctor.diagnosis.logs.sightings import Problem
from matrix.atlas import parse_version


def _runtime_for(kind: str) -> Callable[[Problem], releases.Advice]:
    def advise(problem: Problem) -> releases.Advice:
        numbers = [parse_version(number)[0] for number in problem.all(kind)]
        known = numbers and not problem.near("domainai.onnx.ml|domaincom")
        return releases.for_format(kind, max(numbers)) if known else releases.Advice()

    return advise


def _data_file(problem: Problem) -> dict[str, str]:
    found = re.search(r"\w[\w.-]{0,80}(\.onnx_data|\.data|\.bin|\.weights)\b", problem.sightings[0].text)
    return {"title": f"The model's external data, {found[0]}, is missing or out of reach"} if found else {}


RULES = {
    "invalid-input-type": Rules(cells=cells),
    "mixed-types": Rules(
        refine=(
            lambda problem: (
                {} if problem.one("other") else {"cause": "{op} needs one type for its inputs, and only one is {one}."}
            )
        )
    ),
    "ir-version": Rules(runtime=_runtime_for("ir")),
    "opset-version": Rules(runtime=_runtime_for("opset")),
    "external-data": Rules(refine=_data_file),
}
