"""What float16 does to a model, whether or not this machine or these outputs would show it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from doctor.evaluation import culprits, float16
from doctor.evaluation.criteria import Criteria
from doctor.evaluation.reference import own_target
from doctor.evaluation.sweeps import Sweeps
from doctor.evaluation.trials import compare, with_outputs
from doctor.models.dataset import Dataset
from doctor.models.model import Model
from doctor.wording import gist, title_of
from matrix.session import Session
from probes.api.errors import BackendError
from probes.api.faults import Fault
from probes.api.models import Target
from probes.api.trials import Sample, Trial
from probes.backends import BACKENDS
from probes.runtime import npz


def _holds_nan_or_plus_infinity(sample: Sample) -> bool:
    outputs = npz.load(sample.expected).values() if os.path.exists(sample.expected) else ()
    return not all((values < np.inf).all() for values in outputs if values.dtype.kind == "f")


@dataclass(eq=False)
class Hazards:
    session: Session
    dataset: Dataset
    sweeps: Sweeps
    criteria: Criteria
    #: Where a check that could not be made is noted.
    caveats: list[Fault]

    def scan(self, model: Model, target: Target, samples: Sequence[Sample]) -> list[Fault]:
        """Every op that fails or overflows there, for a model in that backend's own format."""
        backend, calls = BACKENDS[target.backend], [sample.inputs for sample in samples]
        try:
            executor = self.session.executor(backend.name, isolation=model.isolation)
            found = executor.run(backend.scan, model.spec, target, calls)
        except BackendError as error:
            detail = f"Its ops were not watched for overflow: {gist(error.message, 160)}"
            self.caveats += [Fault("not-examined", detail)] if target.dtype == "float16" else []
            return []
        return [one if one.kind == "float16-overflow" else one._replace(target=title_of(target)) for one in found]

    def _in_float16_graph(self, model: Model) -> list[Fault]:
        """Only if it shows in the outputs: a mask may well turn into minus infinity."""
        assert model.graph
        true = self.sweeps.true_values(model, ranges=True)
        if not (broken := float16.overflows(model.graph, true.values.ranges)):
            return []
        found = compare(self.dataset.few(), true.samples, self.criteria.logits)
        is_right = found is None or found.judged_db >= self.criteria.gate.snr_db
        return [] if is_right and not any(map(_holds_nan_or_plus_infinity, true.samples)) else broken

    def of(self, model: Model, target: Target) -> list[Fault]:
        """``model`` is what is to run on the target."""
        original, graph_form = model.lineage[-1], next((one for one in model.lineage if one.graph), None)
        if target.dtype != "float16":
            return []
        if graph_form and graph_form.graph and graph_form.dtype == "float32":
            ranges = self.sweeps.true_values(graph_form, ranges=True).values.ranges
            return list(float16.hazards(graph_form.graph, ranges))
        if graph_form:
            return self._in_float16_graph(graph_form) if graph_form.dtype == "float16" else []
        if model.dtype != "float32":  # it has no float32 values to judge by, or its converter chose what stays so
            return []
        own = own_target(original)
        eager = target if target.backend == own.backend else own._replace(dtype="float16")
        return [one for one in self.scan(original, eager, self.dataset.few()) if one.kind == "float16-overflow"]

    def no_better_than_true_float16(self, model: Model, trial: Trial) -> Trial:
        """A CPU may compute a float16 graph in float32, and hide what a GPU would show."""
        few, computed = self.dataset.few(), self.sweeps.true_values(model).samples
        if not ((true := compare(few, computed, self.criteria.logits)) and trial.fidelity):
            return trial
        if self.criteria.gate.miss(true := true._replace(error_db=0.0)):
            return trial._replace(fidelity=true, compared=[one for one, _ in with_outputs(few, computed)])
        if true.judged_db < trial.fidelity.judged_db:
            return trial._replace(fidelity=trial.fidelity._replace(snr_db=true.snr_db, excused_db=true.excused_db))
        return trial

    def not_finite(self, model: Model) -> list[Fault]:
        """The nodes at which the NaN or infinity in a graph's outputs starts."""
        assert model.graph
        ranges, detail = self.sweeps.true_values(model, ranges=True).values.ranges, "it gives that from finite values"
        return [culprits.blame(model.graph, "not-finite", name, detail) for name, seen in ranges.items() if seen.breaks]
