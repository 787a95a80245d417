"""Packages that are missing, broken or in each other's way."""

from __future__ import annotations

import re
from collections.abc import Iterator

from doctor.findings.evidence import Evidence
from doctor.report import ERROR, INFO, WARNING, Finding
from doctor.wording import gist, listed
from probes.backends import BACKENDS
from probes.backends.spec import Spec

_NUMPY_ABI = re.compile(r"_ARRAY_API|compiled using NumPy 1|numpy\.core\.multiarray failed|numpy\.dtype size changed")
_DISTRIBUTION_OF = {
    "pkg_resources": '"setuptools<81"',
    "google": "protobuf",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}


def _installed(spec: Spec, evidence: Evidence) -> list[str]:
    return [name for name in spec.distributions if name in evidence.environment.stack.packages]


def _remedy(spec: Spec, problem: str, evidence: Evidence) -> tuple[str, str]:
    if _NUMPY_ABI.search(problem):
        return "It was built for numpy 1. Upgrade it, or go back to that numpy:", 'install "numpy<2"'
    missing = re.search(r"No module named '([A-Za-z]\w*)", problem)
    if missing and missing[1] != spec.module:
        return "Add the package that it lacks:", f"install {_DISTRIBUTION_OF.get(missing[1], missing[1])}"
    return "Reinstall it:", f"install --force-reinstall {(_installed(spec, evidence) or spec.distributions)[0]}"


def broken_backends(evidence: Evidence) -> Iterator[Finding]:
    backends = evidence.environment.backends
    for name, info in backends.items():
        spec = BACKENDS[name]
        if (
            not info.installed
            or not info.problem
            or any(needed in backends and backends[needed].problem for needed in spec.needs)
        ):
            continue  # a backend that only lacks another is no problem of its own
        if info.problem.startswith("needs "):
            spec = BACKENDS[spec.needs[0]]
        advice, arguments = _remedy(spec, info.problem, evidence)
        yield Finding(
            "backend-import-failed",
            ERROR,
            f"{spec.title} does not import",
            gist(info.problem, 400),
            advice,
            evidence.pip(arguments),
        )


def missing_backends(evidence: Evidence) -> Iterator[Finding]:
    missing = [BACKENDS[name] for name, info in evidence.environment.backends.items() if not info.installed]
    if missing:
        titles = listed(spec.title for spec in missing)
        command = evidence.pip("install " + " ".join(spec.distributions[0] for spec in missing))
        verb = "is" if len(missing) == 1 else "are"
        yield Finding(
            "backend-missing",
            INFO,
            f"{titles} {verb} not installed",
            "Nothing was tested there.",
            "Add what you need:",
            command,
        )


def clashing_wheels(evidence: Evidence) -> Iterator[Finding]:
    for spec in (BACKENDS[name] for name in evidence.environment.backends):
        wheels = _installed(spec, evidence)
        if len(wheels) > 1:
            keep = wheels[-1] if evidence.environment.machine.gpus else wheels[0]
            yield Finding(
                "clashing-wheels",
                WARNING,
                f"{listed(wheels)} are {'both' if len(wheels) == 2 else 'all'} installed",
                f"They share the folder {spec.module}/, so the one installed last overwrote the other's files. "
                "Removing only one of them breaks what is left.",
                "Remove them together, then install one:",
                evidence.pip(f"uninstall -y {' '.join(wheels)}", f"install {keep}"),
            )
