"""Packages that are missing, broken or in each other's way."""

import re
from collections.abc import Iterator

from doctor.diagnosis.evidence import Evidence
from doctor.report import Finding, Severity
from doctor.wording import gist, listed
from probes.api.backend import Backend
from probes.backends import BACKENDS
from probes.backends.coreml import NO_NATIVE_PARTS

_NUMPY_ABI = re.compile(r"_ARRAY_API|compiled using NumPy 1|numpy\.core\.multiarray failed|numpy\.dtype size changed")
_DISTRIBUTION_OF = {
    "pkg_resources": '"setuptools<81"',
    "google": "protobuf",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}


def _installed(backend: Backend, evidence: Evidence) -> list[str]:
    return [name for name in backend.distributions if name in evidence.environment.stack.packages]


def _remedy(backend: Backend, problem: str, evidence: Evidence) -> tuple[str, str]:
    if _NUMPY_ABI.search(problem):
        return "It was built for numpy 1. Upgrade it, or go back to that numpy:", 'install "numpy<2"'
    missing = re.search(r"No module named '([A-Za-z]\w*)", problem)
    if missing and missing[1] != backend.module:
        return "Add the package that it lacks:", f"install {_DISTRIBUTION_OF.get(missing[1], missing[1])}"
    return "Reinstall it:", f"install --force-reinstall {(_installed(backend, evidence) or backend.distributions)[0]}"


def _coremltools_without_a_wheel(evidence: Evidence) -> Finding:
    stack = evidence.environment.stack
    cause = (
        f"It has no wheel for Python {stack.python} on {stack.system}, so pip installed its Python files alone. "
        "They cannot write a model, and nothing was tested there."
    )
    fix = "Convert with Python 3.13 or older, on macOS or on x86-64 Linux."
    return Finding("backend-incomplete", Severity.WARNING, NO_NATIVE_PARTS, cause, fix)


def broken_backends(evidence: Evidence) -> Iterator[Finding]:
    backends = evidence.environment.backends
    for name, info in backends.items():
        if NO_NATIVE_PARTS in info.problem:
            yield _coremltools_without_a_wheel(evidence)
        elif info.installed and info.problem and info.lacks not in backends:  # that one has its own finding
            backend = BACKENDS[info.lacks or name]
            advice, arguments = _remedy(backend, info.problem, evidence)
            title, cause = f"{backend.title} does not import", gist(info.problem, 400)
            yield Finding("backend-import-failed", Severity.ERROR, title, cause, advice, evidence.pip(arguments))


def missing_backends(evidence: Evidence) -> Iterator[Finding]:
    missing = [BACKENDS[name] for name, info in evidence.environment.backends.items() if not info.installed]
    if missing:
        titles = listed(backend.title for backend in missing)
        command = evidence.pip("install " + " ".join(backend.distributions[0] for backend in missing))
        title = f"{titles} {'is' if len(missing) == 1 else 'are'} not installed"
        yield Finding(
            "backend-missing", Severity.INFO, title, "Nothing was tested there.", "Add what you need:", command
        )


def clashing_wheels(evidence: Evidence) -> Iterator[Finding]:
    for backend in (BACKENDS[name] for name in evidence.environment.backends):
        wheels = _installed(backend, evidence)
        if len(wheels) > 1:
            keep = wheels[-1] if evidence.environment.machine.gpus else wheels[0]
            yield Finding(
                "clashing-wheels",
                Severity.WARNING,
                f"{listed(wheels)} are {'both' if len(wheels) == 2 else 'all'} installed",
                f"They share the folder {backend.module}/, so the one installed last overwrote the other's files. "
                "Removing only one of them breaks what is left.",
                "Remove them together, then install one:",
                evidence.pip(f"uninstall -y {' '.join(wheels)}", f"install {keep}"),
            )
