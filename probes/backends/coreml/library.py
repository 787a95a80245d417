"""Core ML in a worker. It places each op itself and keeps tiny ones on the CPU, so that is the one device."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module

from probes.api.backend import Device, Library, PreparedOp, Runner
from probes.api.errors import BackendError
from probes.api.models import RunnerConfig, Target
from probes.api.trials import Placement
from probes.backends.coreml import BACKEND, NO_NATIVE_PARTS, targets
from probes.backends.coreml.ops import OpModel
from probes.case import Case
from probes.runtime import npz


class CoreMlLibrary(Library):
    def discover(self) -> list[Device]:
        return [Device("cpu", "" if targets.newest_here() else "converts only")]

    def prepare(self, case: Case, device: str, timed: bool = False) -> PreparedOp:
        return OpModel(case)

    def open(self, config: RunnerConfig) -> Runner:
        from probes.backends.coreml.replay import Replay, runs_here

        return super().open(config) if runs_here(config.model) else Replay(config)

    def placement(self, runner: Runner, config: RunnerConfig, target: Target, calls: Sequence[str]) -> Placement:
        from probes.backends.coreml.replay import Replay

        placement = Placement(replayed=isinstance(runner, Replay))
        if target.dtype != "float16" or target.quantization:
            return placement
        try:
            replay = runner if isinstance(runner, Replay) else Replay(config)
            overflows = [name for call in calls for name in replay.overflows(npz.load(call))]
        except BackendError as error:  # it may lack an op that Core ML has
            return placement._replace(why_unwatched=error.message)
        return placement._replace(overflows=list(dict.fromkeys(overflows)))


def _require_native_parts() -> None:
    """Where it has no wheel, pip installs its Python alone. That imports, and then fails on every model."""
    try:
        for name in ("libmilstoragepython", "libmodelpackage"):
            import_module(f"coremltools.{name}")
    except ImportError as error:
        raise ImportError(f"{NO_NATIVE_PARTS} ({error})") from None


_require_native_parts()
LIBRARY = CoreMlLibrary(BACKEND)
