"""Commands that several fixes give. A log may come from another machine, so they name no interpreter."""

from doctor.diagnosis.cuda_builds import BLACKWELL, FIRST_BLACKWELL_DRIVER, OLDEST_DRIVER, CudaSetup
from doctor.diagnosis.logs.sightings import Problem

PREFLIGHT = 'doctor.preflight(model, example_inputs, dtype="{}", device="{}")'
CALIBRATION = "doctor.check_calibration(model, data, transform_fn)"


def pip(*arguments: str) -> str:
    return "\n".join(f"python -m pip {part}" for part in arguments)


def cuda_setup(problem: Problem) -> CudaSetup:
    blackwell = problem.near(r"sm_1[02]\d") or problem.one("gpu").lower().replace(" ", "").startswith("rtx50")
    driver = problem.one("driver") or (str(FIRST_BLACKWELL_DRIVER) if blackwell else "")
    torch_cuda = problem.one("torch-cuda")
    driver = driver or str(OLDEST_DRIVER.get(int(torch_cuda or 0), ""))  # it runs that build of torch
    return CudaSetup(driver, BLACKWELL if blackwell else None, torch_cuda)


def reinstall_torch(problem: Problem) -> str:
    """A log does not say what else is installed, and torchvision must match torch."""
    return pip(cuda_setup(problem).torch(["torchvision"]))
