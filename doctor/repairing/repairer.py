"""Diagnose, mend and try again until the model runs on the target; then verify it against the original."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from doctor.checking import culprits, values
from doctor.checking.attempt import EXACT_DB, LOSSY_DB, least_db
from doctor.checking.bench import Bench, Target
from doctor.checking.faults import Fault
from doctor.checking.reference import reference
from doctor.checking.scales import rounded_scales
from doctor.graphs.types import Typing
from doctor.models.opened import Opened, open_onnx
from doctor.repairing import mend_kernels, mend_scales, mend_types, mend_versions, to_float16
from doctor.repairing.editing import Surgery, Unmendable
from doctor.repairing.regions import Regions
from doctor.repairing.staging import Staging
from doctor.wording import count
from probes.models.fidelity import Fidelity

Mender = Callable[[Surgery, Sequence[Fault]], None]

#: For each kind of fault, what mends it. A round runs the first that has work, for the later ones rely on it.
MENDERS: dict[str, Mender] = {
    "invalid-types": mend_types.mend,
    "version-too-new": mend_versions.mend,
    "op-too-new": mend_versions.mend,
    "rounded-scales": mend_scales.mend,
    "stale-shapes": mend_types.drop_shapes,
    **dict.fromkeys(("no-kernel", "other-provider-op", "converter-lacks-op", "crash"), mend_kernels.mend),
}
_MOST_ROUNDS = 10
_LEVELS = 5
#: A little above what is promised, since other inputs give another figure.
_HALF_GOAL_DB = EXACT_DB + 3


class Refused(Exception):
    """The model cannot be mended. ``faults`` says what the user must do."""

    def __init__(self, why: str, faults: Sequence[Fault]) -> None:
        super().__init__(why)
        self.faults = faults


class Repaired(NamedTuple):
    draft: str
    changes: dict[str, list[str]]
    #: None for a model that draws random numbers.
    fidelity: Fidelity | None
    reference: str
    #: The dtype or the device that stood in for the target's, if one did.
    runs_as: str | None


class Repairer:
    """``target.dtype`` is float16 to convert a float32 model, and otherwise the model's own."""

    def __init__(self, bench: Bench, original: Opened, target: Target, staging: Staging) -> None:
        self._bench, self._original, self._target, self._staging = bench, original, target, staging
        self._changes: dict[str, list[str]] = {}

    def _saved(self, surgery: Surgery) -> Opened:
        path = self._staging.draft()
        surgery.save(path, self._staging.data_name)
        return open_onnx(path)

    def _accept(self, old: Opened, changes: dict[str, list[str]]) -> None:
        for summary, nodes in changes.items():
            self._changes[summary] = list(dict.fromkeys([*self._changes.get(summary, ()), *nodes]))
        self._staging.discard(old.source["path"])

    def _round(self, model: Opened, found: culprits.Diagnosis) -> Opened:
        assert model.graph
        if beyond := [fault for fault in found.faults if fault.kind not in MENDERS]:
            raise Refused("it has faults that no rewrite can mend", [*beyond, *found.faults])
        mender = next(mender for kind, mender in MENDERS.items() if any(fault.kind == kind for fault in found.faults))
        faults = [fault for fault in found.faults if MENDERS[fault.kind] is mender]
        surgery = Surgery(
            model.graph, found.shapes, flat=any(fault.node in model.graph.inlined or fault.limit for fault in faults)
        )
        try:
            mender(surgery, faults)
        except Unmendable as error:
            raise Refused(str(error), found.faults) from None
        mended = self._saved(surgery)
        self._accept(model, surgery.changes)
        return mended

    def _running(self, model: Opened) -> Opened:
        for number in range(_MOST_ROUNDS + 1):
            target = self._target._replace(dtype=model.dtype)
            trial = self._bench.trial(model, target)
            assert model.graph
            rounded = culprits.Diagnosis([] if trial.status else list(rounded_scales(model.graph)), {})
            if not trial.status and not rounded.faults:
                return model
            found = culprits.diagnose(self._bench, model, target, trial) if trial.status else rounded
            if number < _MOST_ROUNDS:
                model = self._round(model, found)
        raise Refused("mending one fault kept bringing out another", found.faults)

    def _in_half(self, model: Opened) -> Opened:
        """Judged in true float16, with each value stored so: the target may hide what a GPU would show."""
        graph = model.graph
        assert graph
        true = values.evaluate(self._bench, model, ranges=True)
        graph.typing = Typing(graph.proto.graph, graph.opsets, true.types)
        regions = Regions(graph, true.ranges)
        tried: list[tuple[float, set[str], Opened, dict[str, list[str]]]] = []
        for half in (regions.half(level) for level in range(_LEVELS)):
            if tried and half == tried[-1][1]:
                continue
            surgery = Surgery(graph, flat=True)
            to_float16.convert(surgery, half)
            draft = self._saved(surgery)
            snr_db = (
                _HALF_GOAL_DB
                if graph.is_random
                else self._bench.compare(true.outputs, values.evaluate(self._bench, draft).outputs).snr_db
            )
            tried.append((snr_db, half, draft, surgery.changes))
            if snr_db >= _HALF_GOAL_DB:
                break
        best = max(snr_db for snr_db, *_ in tried)
        snr_db, half, draft, changes = next(
            entry
            for entry in tried
            if entry[0] >= min(best, _HALF_GOAL_DB, max(best - 3, EXACT_DB if best >= EXACT_DB else 0))
        )
        if snr_db < LOSSY_DB:
            raise Refused(
                f"in true float16 it reaches only {snr_db:.0f} dB", list(values.float16_hazards(graph, true.ranges))
            )
        kept = [graph.label(name) for name in values.halvable(graph) if name not in half]
        changes[f"Converted {count(len(half), 'node')} to float16; inputs and outputs stay float32"] = []
        changes.update({f"Kept {count(len(kept), 'node')} in float32, where the values need it": kept} if kept else {})
        self._accept(model, changes)
        return draft

    def _verified(self, model: Opened, converted: bool) -> tuple[Fidelity, str]:
        true, method = reference(self._bench, self._original, as_meant=True)
        if not true:
            raise Refused("nothing here can compute the original's results, so a repair could not be verified", [])
        results = [self._bench.trial(model, self._target._replace(dtype=model.dtype)).outputs]
        results += [values.evaluate(self._bench, model).outputs] if converted else []
        found = min((self._bench.compare(true, outputs) for outputs in results), key=lambda item: item.snr_db)
        if found.snr_db < least_db(self._original, self._target.dtype):
            fault = Fault("inaccurate", detail=f"After the repair, {found.describe()}.", target=self._target.title)
            raise Refused("the result does not match the original", [fault])
        return found, method

    def run(self) -> Repaired:
        model = self._running(self._original)
        converted = self._target.dtype != self._original.dtype
        if converted:
            model = self._running(self._in_half(model))
        assert model.graph
        if model is self._original:
            model = self._running(self._saved(Surgery(model.graph)))
        assert self._original.graph
        fidelity, method = (None, "") if self._original.graph.is_random else self._verified(model, converted)
        ran = self._bench.trial(model, self._target._replace(dtype=model.dtype))
        return Repaired(model.source["path"], self._changes, fidelity, method, ran.runs_as)
