"""Every path for one model. The cells predict, and running decides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from doctor.checking.attempt import Attempts, Verdict
from doctor.checking.bench import Bench, Target
from doctor.checking.forms import takes
from doctor.graphs import walk
from doctor.models.inputs import Calls
from doctor.models.opened import Opened
from doctor.report import Path
from doctor.wording import gist
from matrix.catalog import Catalog
from matrix.lab import Lab
from matrix.selection import CORE_DTYPES, Filters
from probes.backends import BACKENDS
from probes.outcome import EMULATED, SKIPPED, UNAVAILABLE, Cell, Outcome


class Survey(NamedTuple):
    verdicts: list[Verdict]
    cells: list[Outcome]


def ops_of(model: Opened, catalog: Catalog) -> list[str]:
    """For each kind of node, the op whose probe is that node alone, or else ends in it."""
    if not model.graph:
        return list(catalog.essential)
    kinds = {f"{walk.domain_of(node)}.{node.op_type}".lstrip(".") for node in model.graph.nodes.values()}
    by_kind: dict[str, str] = {}
    for op, entry in sorted(catalog.ops.items(), key=lambda item: (len(item[1]["nodes"]), item[0] not in catalog.core)):
        if entry["nodes"] and set(entry["nodes"]) <= kinds:
            by_kind.setdefault(entry["nodes"][0], op)
    return [op for op in catalog.ops if op in by_kind.values()]


def _dtypes(model: Opened, backend: str, filters: Filters) -> list[str]:
    """Only a float32 model is converted. Any other is checked as it is, whatever dtype was asked for."""
    spec = BACKENDS[backend]
    if model.dtype != "float32":
        return [model.dtype] * (model.dtype in spec.dtypes and not spec.only_quantized)
    offered = [dtype for dtype in CORE_DTYPES if dtype in spec.dtypes] + ["int8"] * ("quantize" in spec.offers)
    return [dtype for dtype in offered if Filters(dtypes=filters.dtypes).admit("", "", dtype)]


def _targets(lab: Lab, model: Opened, backend: str, filters: Filters, looked_at: bool) -> Iterator[Target]:
    listed = [device.name for device in lab.backend(backend).devices] if looked_at else []
    for device in filters.devices_of(backend, listed or ["cpu"]):
        yield from (Target(backend, device, dtype) for dtype in _dtypes(model, backend, filters))


def _ruled_out(target: Target, model: Opened, cells: Sequence[Outcome], filters: Filters) -> str:
    """Why a path that would change the model's precision is not worth trying. One that was asked for always is."""
    spec = BACKENDS[target.backend]
    if target.dtype == model.dtype:
        return ""
    if target.dtype == "bfloat16" and "retype" in spec.offers:
        return "there is no converter to bfloat16"
    if filters.dtypes or (spec.name in filters.backends_asked() and spec.dtypes == (target.dtype,)):
        return ""
    if target.dtype == "int8":
        return "it changes the weights; --dtype int8 tries it"
    emulated = [outcome for outcome in cells if outcome.status == EMULATED]
    return (
        f"no gain: {emulated[0].cell.id} runs as {emulated[0].runs_as}"
        if emulated and 2 * len(emulated) >= len(cells)
        else ""
    )


class Surveyor:
    def __init__(self, lab: Lab, model: Opened, given: Calls, filters: Filters, logits: Sequence[str] = ()) -> None:
        self._lab, self._model, self._filters = lab, model, filters
        self._backends = [name for name in BACKENDS if filters.admit(name)]
        self._attempts = Attempts(Bench(lab, given, logits, timed=len(self._backends) > 1), model, bool(filters.dtypes))
        self._ops = ops_of(model, lab.catalog)

    def _cells(self, target: Target) -> list[Outcome]:
        cells = [Cell(*target, op) for op in self._ops]
        tells = (
            self._model.graph is not None or "onnx" in BACKENDS[target.backend].opens
        )  # else the run itself is as quick
        return (
            self._lab.outcomes([cell for cell in cells if self._lab.catalog.has(cell)])
            if tells and target.dtype != "int8"
            else []
        )

    def _verdict(self, target: Target, cells: Sequence[Outcome]) -> Verdict:
        if not takes(target.backend, self._model.source["format"]):
            return Verdict(Path(*target, SKIPPED, f"it does not take {self._model.source['format']} models"))
        heavy = [outcome for outcome in cells if outcome.cell.op in self._lab.catalog.essential] or cells
        if reason := _ruled_out(target, self._model, heavy, self._filters):
            return Verdict(Path(*target, SKIPPED, reason))
        if problem := self._lab.backend(target.backend).why_unavailable(target.device):
            return Verdict(Path(*target, UNAVAILABLE, gist(problem, 100)))
        return self._attempts.run(
            target, next((outcome.runs_as for outcome in heavy if outcome.status == EMULATED), None)
        )

    def _predictions(self, backend: str) -> dict[Target, list[Outcome]]:
        reaches = takes(backend, self._model.source["format"])
        on_cpu = [Target(backend, "cpu", dtype) for dtype in _dtypes(self._model, backend, self._filters)]
        # A backend is not even imported if none of its paths will be tried.
        needed = reaches and not all(_ruled_out(target, self._model, (), self._filters) for target in on_cpu)
        targets = _targets(self._lab, self._model, backend, self._filters, needed)
        return {target: self._cells(target) if needed else [] for target in targets}

    def run(self) -> Survey:
        """The cells run side by side. The models run one at a time, so that their timings are fair."""
        predicted = {
            target: cells
            for found in self._lab.for_each_backend(self._backends, self._predictions)
            for target, cells in found.items()
        }
        return Survey(
            [self._verdict(*item) for item in predicted.items()],
            [outcome for cells in predicted.values() for outcome in cells],
        )
