"""Which paths are worth building. The matrix's cells rule out the others."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from doctor import paths
from doctor.checking.bench import Target
from doctor.checking.forms import takes
from doctor.checking.reference import home_of
from doctor.checking.survey import ops_of
from doctor.models.opened import ask
from doctor.optimizing.job import Job
from doctor.optimizing.ways import WAYS, Way
from doctor.report import Path
from doctor.wording import gist
from probes.backends import BACKENDS
from probes.dtypes import HALVES
from probes.outcome import EMULATED, FAILURES, OK, SKIPPED, UNAVAILABLE, Cell, Outcome

#: Where nearly all of a model's time goes.
_HEAVY = ("matmul", "conv2d")
_HOPELESSLY_SLOWER = 5


class Planned(NamedTuple):
    way: Way
    #: Its status is ok or emulated if it is to be built.
    path: Path

    @property
    def target(self) -> Target:
        return Target(*self.path[:3])

    @property
    def is_open(self) -> bool:
        return self.path.status in (OK, EMULATED)


def tool_of(way: Way) -> str:
    """The backend whose library builds it."""
    return way.job.partition(".")[0] if ":" in way.job else way.backend


class Plan:
    def __init__(self, job: Job) -> None:
        self._job, self._lab, self._model = job, job.lab, job.model
        self.cells: dict[Cell, Outcome] = {}

    @cached_property
    def _ops(self) -> list[str]:
        if self._model.source["format"] != "torch":
            return ops_of(self._model, self._lab.catalog)
        arguments = {"source": self._model.source, "call": self._job.samples.usual}
        used = ask(self._lab, "torch", "probes.backends.torch.models:functions", arguments, f"{self._model.name} fails")
        return [op for op in self._lab.catalog.ops if op in used]

    def _outcomes(self, target: Target, ops: Sequence[str]) -> list[Outcome]:
        cells = [Cell(*target, op) for op in dict.fromkeys(ops)]
        found = self._lab.outcomes([cell for cell in cells if self._lab.catalog.has(cell)])
        self.cells.update({outcome.cell: outcome for outcome in found})
        return found

    def saturates(self, device: str) -> bool:
        """Whether 8-bit products overflow there. Without NNCF that is not known, and taken to be so."""
        return not all(self._outcomes(Target("nncf", device, "int8"), ["int8_saturation"]))

    def computes_in(self, target: Target) -> bool:
        heavy = self._outcomes(target, _HEAVY)
        return bool(heavy) and all(outcome.status == OK for outcome in heavy)

    def _failing_cell(self, target: Target) -> str:
        """A graph keeps single ops wide where it must. An eager model has one dtype, unless its own code casts."""
        eager = target.backend == self._model.source["format"] == "torch"
        ops = self._ops if eager else [op for op in _HEAVY if op in self._ops]
        failed = [outcome for outcome in self._outcomes(target, ops) if outcome.status in FAILURES]
        if failed and eager:
            arguments = {**target._asdict(), "source": self._model.source, "inputs": [self._job.samples.usual]}
            del arguments["backend"]
            if not ask(self._lab, "torch", "probes.backends.torch.models:scan", arguments, f"{self._model.name} fails"):
                return ""
        return f"{failed[0].cell.id} is {failed[0].status}" if failed else ""

    def _no_gain(self, path: Path) -> str:
        if path.status == EMULATED:
            return f"no gain: {path.id}/{_HEAVY[0]} runs as {path.runs_as}"
        if path.device != "cpu":
            return ""
        narrow, full = (paths.timed(self._lab, path._replace(dtype=dtype)) for dtype in (path.dtype, "float32"))
        slower = (narrow.milliseconds or 0) / (full.milliseconds or 1)
        return (
            f"no gain: {path.id}/{_HEAVY[0]} and others run {slower:.0f}x slower" if slower > _HOPELESSLY_SLOWER else ""
        )

    def _by_cells(self, path: Path) -> Path:
        job, target = self._job, Target(*path[:3])
        # Weights alone are widened again before they are used.
        probed = target._replace(dtype="float32") if path.variant == "weights" else target
        if reason := self._failing_cell(probed):
            return path._replace(status=SKIPPED, reason=reason)
        if path.dtype not in HALVES:
            return path
        if widened := [outcome for outcome in self._outcomes(target, _HEAVY[:1]) if outcome.status == EMULATED]:
            path = path._replace(status=EMULATED, runs_as=widened[0].runs_as)
        if not paths.usable(path, job.goal.native):
            return path._replace(status=SKIPPED, reason=f"{widened[0].cell.id} runs as {path.runs_as}")
        reason = "" if job.filters.dtypes or job.goal.aim == "size" else self._no_gain(path)
        return path._replace(status=SKIPPED, reason=reason, runs_as=None) if reason else path

    def _unsuited(self, way: Way) -> str:
        """What rules a way out before any backend is asked."""
        own = self._model.source["format"]
        if not takes(way.backend, own):
            return f"it does not take {own} models"
        if way.platform not in ("", sys.platform):
            return f"it cannot be run here; --backend {way.backend} converts for it"
        if way.activations and not self._job.samples.calibration:
            return "it needs 8 or more real inputs from --inputs"
        if self._job.goal.aim == "size" and way.dtype != "float32" and not (way.job or way.direct):
            return "its file is the float32 one"
        return ""

    def _judged(self, way: Way, path: Path) -> Path:
        if reason := self._unsuited(way):
            return path._replace(status=SKIPPED, reason=reason)
        for backend, device in ((way.backend, path.device), (tool_of(way), "cpu")):
            if problem := self._lab.backend(backend).why_unavailable(device):
                return path._replace(status=UNAVAILABLE, reason=gist(problem, 100))
        return path if way.dtype == "float32" else self._by_cells(path)  # a repair may mend what fails in float32

    def _of_backend(self, backend: str) -> Iterator[Planned]:
        model, filters = self._model, self._job.filters
        for way in WAYS:
            # A model that is not in float32 runs as it is.
            dtype = model.dtype if way.dtype == "float32" else way.dtype
            if way.backend != backend or (way.dtype != "float32" and model.dtype != "float32"):
                continue
            listed = [] if self._unsuited(way) else [device.name for device in self._lab.backend(backend).devices]
            for device in filters.devices_of(backend, listed or ["cpu"]):
                if filters.admit(backend, device, dtype) and device in (way.devices or [device]):
                    yield Planned(way, self._judged(way, Path(backend, device, dtype, OK, variant=way.variant)))

    def make(self) -> list[Planned]:
        """In the order in which to build them."""
        filters, own = self._job.filters, self._model.source["format"]
        backends = [name for name in BACKENDS if filters.admit(name) and (takes(name, own) or name in filters.backends)]
        planned = [entry for backend in backends for entry in self._of_backend(backend)]
        return sorted(planned, key=lambda entry: (entry.target != home_of(self._model), WAYS.index(entry.way)))
