"""Find out, by running it, which op works in which dtype on which device and backend.

Every pytest run imports this package for its plugin, so each name is imported when it is first used.
"""

__version__ = "0.6.0"

TYPE_CHECKING = False  # importing typing would cost more than all of this file

if TYPE_CHECKING:
    from doctor.report import Finding as Finding
    from doctor.reports.result import Incompatible as Incompatible
    from doctor.reports.result import Result as Result
    from doctor.workflows.load import load as load
    from doctor.workflows.optimize.api import optimize as optimize
    from doctor.workflows.preflight.calibration import check_calibration as check_calibration
    from doctor.workflows.preflight.cells import require as require
    from doctor.workflows.preflight.cells import supports as supports
    from doctor.workflows.preflight.dtype_choice import best_dtype as best_dtype
    from doctor.workflows.preflight.fallback_mode import fallbacks as fallbacks
    from doctor.workflows.preflight.model import preflight as preflight
    from matrix.errors import UsageError as UsageError
    from probes.api.outcome import Outcome as Outcome
    from probes.ops.custom import Op as Op

_HOMES = {
    "Finding": "doctor.report",
    "Incompatible": "doctor.reports.result",
    "Op": "probes.ops.custom",
    "Outcome": "probes.api.outcome",
    "Result": "doctor.reports.result",
    "UsageError": "matrix.errors",
    "best_dtype": "doctor.workflows.preflight.dtype_choice",
    "check_calibration": "doctor.workflows.preflight.calibration",
    "fallbacks": "doctor.workflows.preflight.fallback_mode",
    "load": "doctor.workflows.load",
    "optimize": "doctor.workflows.optimize.api",
    "preflight": "doctor.workflows.preflight.model",
    "require": "doctor.workflows.preflight.cells",
    "supports": "doctor.workflows.preflight.cells",
}
__all__ = list(_HOMES)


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
