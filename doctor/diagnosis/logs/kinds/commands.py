"""Commands that several fixes give. A log may come from another machine, so they name no interpreter."""

from doctor.diagnosis.devices import cuda_torch
from doctor.diagnosis.logs.kind import Problem

CHECK = "doctor check {model|MODEL.onnx}"
REPAIR = "doctor repair {model|MODEL.onnx} -o repaired.onnx"
PREFLIGHT = 'doctor.preflight(model, example_inputs, dtype="{}", device="{}")'
CALIBRATION = "doctor.check_calibration(model, data, transform_fn)"
_FIRST_BLACKWELL_DRIVER = "570"


def pip(*arguments: str) -> str:
    return "\n".join(f"python -m pip {part}" for part in arguments)


def reinstall_torch(problem: Problem) -> str:
    blackwell = problem.near(r"sm_1[02]\d") or problem.one("gpu").lower().replace(" ", "").startswith("rtx50")
    return pip(cuda_torch(problem.one("driver") or (_FIRST_BLACKWELL_DRIVER if blackwell else "")))
