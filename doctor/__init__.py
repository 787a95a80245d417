"""Find out, by running it, which op works in which dtype on which device and backend.

Every pytest run imports this package for its plugin, so each name is imported when it is first used.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False  # importing typing would cost more than all of this file

if TYPE_CHECKING:
    from doctor.optimizing.api import optimize
    from doctor.optimizing.loading import load
    from doctor.preflighting.calibration import check_calibration
    from doctor.preflighting.cells import require, supports
    from doctor.preflighting.choice import best_dtype
    from doctor.preflighting.model import preflight
    from doctor.preflighting.shown import Incompatible, Result
    from doctor.preflighting.widening import fallbacks
    from doctor.report import Finding
    from matrix.errors import UsageError
    from probes.outcome import Outcome

__all__ = [
    "Finding",
    "Incompatible",
    "Outcome",
    "Result",
    "UsageError",
    "best_dtype",
    "check_calibration",
    "fallbacks",
    "load",
    "optimize",
    "preflight",
    "require",
    "supports",
]

_HOMES = {
    "Finding": "doctor.report",
    "Incompatible": "doctor.preflighting.shown",
    "Outcome": "probes.outcome",
    "Result": "doctor.preflighting.shown",
    "UsageError": "matrix.errors",
    "best_dtype": "doctor.preflighting.choice",
    "check_calibration": "doctor.preflighting.calibration",
    "fallbacks": "doctor.preflighting.widening",
    "load": "doctor.optimizing.loading",
    "optimize": "doctor.optimizing.api",
    "preflight": "doctor.preflighting.model",
    "require": "doctor.preflighting.cells",
    "supports": "doctor.preflighting.cells",
}


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'doctor' has no attribute '{name}'")
        from importlib import import_module

        from doctor.shadowing import complaint

        if problem := complaint():
            raise ImportError(problem)
        globals()[name] = getattr(import_module(_HOMES[name]), name)
        return globals()[name]
