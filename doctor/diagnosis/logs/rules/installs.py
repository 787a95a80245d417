"""Packages that are the wrong build, or do not fit each other."""

from collections.abc import Mapping, Sequence

from doctor.diagnosis.logs.clues import WHEELS, Clue
from doctor.diagnosis.logs.kind import USUAL, Named, Rules
from doctor.diagnosis.logs.rules.commands import pip, reinstall_torch
from doctor.diagnosis.logs.sightings import Problem
from doctor.wording import listed
from matrix import atlas

_NEIGHBOURS = 6
_ON_THE_CPU = ("cpu-half-kernel", "half-pipeline-on-cpu", "no-gpu", "autocast-unsupported")


def _cpu_build(clues: Mapping[str, Clue], seen: Sequence[str]) -> list[Clue]:
    if "mac" in clues and "gpu" not in clues:  # a Mac has no other build
        return []
    return [clues["cpu-build"]] if "cpu-build" in clues and any(kind in seen for kind in _ON_THE_CPU) else []


def _which_torch(problem: Problem) -> dict[str, str]:
    build = f" ({problem.clues['cpu-build'].text})" if "cpu-build" in problem.clues else ""
    gpu = f", though the log names a GPU: {problem.one('gpu')}" if problem.one("gpu") else ""
    cause = (
        f"The CPU-only build of torch is installed{build}. It has no CUDA, so the model can run only on the CPU{gpu}."
    )
    if not gpu and ("mac" in problem.clues or (problem.near("(?<![:c])/users/|/opt/homebrew") and not build)):
        fix = 'A Mac has no CUDA, and no reinstall adds it: use the device "mps", or "cpu", in place of "cuda".'
        return {"cause": cause, "fix": fix}
    return {"cause": cause, "command": reinstall_torch(problem)}


def _both_wheels(clues: Mapping[str, Clue], seen: Sequence[str]) -> list[Clue]:
    """A thread may name two packages without anyone having both, so they must be in one list, or do harm."""
    wheels = [clues[name] for name in WHEELS if name in clues]
    rows = [wheel.line for wheel in wheels if wheel.is_row]
    together = rows[1:] and max(rows) - min(rows) <= _NEIGHBOURS
    return wheels if wheels[1:] and (together or "provider-missing" in seen) else []


def _which_wheels(problem: Problem) -> dict[str, str]:
    names = [name for name in WHEELS if name in problem.clues]
    return {
        "title": f"{listed(names)} are installed together",
        "command": pip(f"uninstall -y {' '.join(names)}", f"install {names[1]}"),
    }


def _newer_runtime(problem: Problem) -> dict[str, str]:
    release = atlas.shipped().first_with("onnxruntime", "numpy2")
    if not release or not problem.near("onnxruntime"):
        return {}
    return {
        "guess": "The module is onnxruntime, which the traceback imports.",
        "fix": f"Upgrade onnxruntime, which works with NumPy 2 from {release}, or go back to NumPy 1:",
    }


RULES = {
    "torch-cpu-build": Rules(inferred=_cpu_build, refine=_which_torch),
    "gpu-architecture": Rules(
        refine=(
            lambda problem: (
                {} if problem.near(r"capabilitysm_[3-6]\d|tooold") else {"command": reinstall_torch(problem)}
            )
        )
    ),
    "numpy-abi": Rules(refine=_newer_runtime),
    "numpy-removed-name": Rules(
        refine=lambda problem: {"command": pip(f'install "numpy<{min(problem.all("version"), default="1.24")}"')}
    ),
    "clashing-wheels": Rules(inferred=_both_wheels, refine=_which_wheels),
    "torch-too-old": Rules(
        cells=lambda seen: [Named("torch", "cpu", USUAL, seen.values.get("op", "grouped_query_attention"))]
    ),
}
