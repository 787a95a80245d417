"""Diagnose, rewrite and try again, until the model runs on the target."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from doctor.evaluation import culprits, explaining, float16
from doctor.evaluation.criteria import EXACT_DB
from doctor.evaluation.evaluation import Candidate, Evaluation
from doctor.evaluation.evaluator import Evaluator
from doctor.evaluation.scales import rounded_scales
from doctor.evaluation.trials import compare
from doctor.models.graphs.editor import CannotRewrite, GraphEditor
from doctor.models.graphs.types import Typing
from doctor.models.model import Model, open_onnx
from doctor.strategies.repair.passes import barriers, kernels, scales, to_float16, types, versions
from doctor.strategies.repair.regions import Regions
from doctor.wording import count
from probes.api.backend import path_of
from probes.api.errors import BackendError
from probes.api.faults import Fault, FaultKind
from probes.api.models import Target
from probes.api.outcome import Status
from probes.api.recipes import Artifact
from probes.api.trials import PERFECT

#: For each kind of fault, the pass that mends it. A round runs the first that has work, for the later ones rely on it.
PASSES: dict[FaultKind, Callable[[GraphEditor, Sequence[Fault]], None]] = {
    "invalid-types": types.apply,
    "version-too-new": versions.apply,
    "op-too-new": versions.apply,
    "rounded-scales": scales.apply,
    "stale-shapes": types.drop_shapes,
    "no-kernel": kernels.apply,
    "other-provider-op": kernels.apply,
    "converter-lacks-op": kernels.apply,
    "crash": kernels.apply,
}
_MOST_ROUNDS = 10
_LEVELS = 5
#: A little above what is promised, since other inputs give another figure.
_MARGIN_DB = 3
_FLOAT16_GOAL_DB = EXACT_DB + _MARGIN_DB


def _refusal(why: str, faults: Sequence[Fault]) -> BackendError:
    return BackendError(Status.UNSUPPORTED, "convert", why, faults)


class _Conversion(NamedTuple):
    snr_db: float
    halved: set[str]
    model: Model
    changes: dict[str, list[str]]


class Repairer:
    def __init__(self, evaluator: Evaluator, target: Target, new_folder: Callable[[], str], data_name: str) -> None:
        self._evaluator, self._target, self._new_folder, self._data_name = evaluator, target, new_folder, data_name
        self._changes: dict[str, list[str]] = {}
        self._drafts: list[Model] = []

    def _saved(self, editor: GraphEditor) -> Model:
        path = os.path.join(self._new_folder(), "model.onnx")
        editor.save(path, self._data_name)
        self._drafts.append(replace(open_onnx(path), behaviour=self._evaluator.model.behaviour))
        return self._drafts[-1]

    def _accept(self, draft: Model, changes: dict[str, list[str]]) -> Model:
        """The other drafts go."""
        for summary, nodes in changes.items():
            self._changes[summary] = list(dict.fromkeys([*self._changes.get(summary, ()), *nodes]))
        for other in (other for other in self._drafts if other is not draft):
            shutil.rmtree(os.path.dirname(path_of(other.spec)), ignore_errors=True)
        self._drafts = [draft]
        return draft

    def _round(self, model: Model, found: culprits.Diagnosis) -> Model:
        assert model.graph
        if beyond := [fault for fault in found.faults if fault.kind not in PASSES]:
            raise _refusal("it has faults that no rewrite can mend", [*beyond, *found.faults])
        rewrite = next(one for kind, one in PASSES.items() if any(fault.kind == kind for fault in found.faults))
        faults = [fault for fault in found.faults if PASSES[fault.kind] is rewrite]
        flat = any(fault.node in model.graph.inlined or fault.limit for fault in faults)
        editor = GraphEditor(model.graph, found.shapes, flat)
        try:
            rewrite(editor, faults)
        except CannotRewrite as error:
            raise _refusal(str(error), found.faults) from None
        return self._accept(self._saved(editor), editor.changes)

    def _diagnosis(self, model: Model) -> culprits.Diagnosis:
        assert model.graph
        evaluator, target = self._evaluator, self._target._replace(dtype=model.dtype)
        if (run := evaluator.trials.smoke_test(model, target)).error:
            return culprits.diagnose(evaluator.sweeps, model, target, run, evaluator.dataset.few())
        return culprits.Diagnosis(list(rounded_scales(model.graph)), {})

    def _tried(self, model: Model) -> Evaluation:
        candidate = Candidate(self._target._replace(dtype=model.dtype))
        return self._evaluator.tried(Evaluation(candidate), model, self._evaluator.criteria)

    def _round_the_optimizer(self, model: Model) -> Model | None:
        """None unless a graph pass of the runtime is what breaks it."""
        assert model.graph
        if not (cured := explaining.without_bad_pass(self._evaluator, self._tried(model))):
            return None
        for rewrite in barriers.rewrites(model.graph, cured.candidate.disabled_passes[0]):
            editor = GraphEditor(model.graph, flat=True)
            rewrite(editor)
            if editor.changes and self._tried(draft := self._saved(editor)).is_right:
                return self._accept(draft, editor.changes)
        raise _refusal("no change to the graph keeps the runtime's optimizer from breaking it", cured.warnings)

    def _running(self, model: Model) -> Model:
        for _ in range(_MOST_ROUNDS):
            found = self._diagnosis(model)
            if not any(fault.kind in PASSES for fault in found.faults) and (
                changed := self._round_the_optimizer(model)
            ):
                return changed
            if not found.faults:
                return model
            model = self._round(model, found)
        if faults := self._diagnosis(model).faults:
            raise _refusal("mending one fault kept bringing out another", faults)
        return model

    def _in_float16(self, model: Model) -> Model:
        """More and more stays float32, until it is right in true float16: the target may hide what a GPU would show."""
        graph, sweeps, criteria = model.graph, self._evaluator.sweeps, self._evaluator.criteria
        assert graph
        if not float16.halvable(graph):
            raise _refusal("none of its nodes can compute in float16", [])
        true = sweeps.true_values(model, ranges=True)
        graph.typing = Typing(graph.proto.graph, graph.opsets, true.values.types)
        regions, tried = Regions(graph, true.values.ranges), list[_Conversion]()
        for halved in (regions.half(level) for level in range(_LEVELS)):
            if tried and halved == tried[-1].halved:
                continue
            editor = GraphEditor(graph, flat=True)
            to_float16.convert(editor, halved)
            draft, snr_db = self._saved(editor), _FLOAT16_GOAL_DB
            if not (graph.random_nodes or true.values.inexact):
                found = compare(true.samples, sweeps.true_values(draft).samples, criteria.logits)
                snr_db = found.snr_db if found else -PERFECT
            tried.append(_Conversion(snr_db, halved, draft, editor.changes))
            if snr_db >= _FLOAT16_GOAL_DB:
                break
        best = max(one.snr_db for one in tried)
        enough = min(best, _FLOAT16_GOAL_DB, max(best - _MARGIN_DB, EXACT_DB if best >= EXACT_DB else 0))
        snr_db, halved, draft, changes = next(one for one in tried if one.snr_db >= enough)
        if snr_db < criteria.gate.snr_db:
            hazards = list(float16.hazards(graph, true.values.ranges))
            raise _refusal(f"in true float16 it reaches only {snr_db:.0f} dB", hazards)
        changes[f"Converted {count(len(halved), 'node')} to float16; inputs and outputs stay float32"] = []
        if kept := [graph.label(name) for name in float16.halvable(graph) if name not in halved]:
            changes[f"Kept {count(len(kept), 'node')} in float32, where the values need it"] = kept
        return self._accept(draft, changes)

    def run(self, original: Model) -> Artifact:
        """Raises ``BackendError``, with the faults that the user must mend, if no pass can."""
        model = self._running(original)
        if self._target.dtype != original.dtype:
            model = self._running(self._in_float16(model))
        if model is original:
            assert model.graph
            model = self._saved(GraphEditor(model.graph))
        return Artifact(path_of(model.spec), dtype=self._target.dtype, changes=self._changes)
