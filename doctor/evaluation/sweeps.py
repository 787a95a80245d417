"""Run an ONNX model one node at a time."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import onnx

from doctor import files
from doctor.models.dataset import Dataset
from doctor.models.graphs import plan
from doctor.models.graphs.model import OnnxModel
from doctor.models.model import Model
from matrix.session import Session
from probes.api.behaviour import Intermediates
from probes.api.errors import BackendError
from probes.api.models import Target
from probes.api.trials import Sample
from probes.backends import BACKENDS
from probes.runtime.sweep import jobs
from probes.runtime.sweep.interpreter import Failure
from probes.runtime.sweep.jobs import Culprits, Values, Versions

_MOST_PASSES = 8


class TrueValues(NamedTuple):
    """A model computed with each value stored in its declared type."""

    #: Each has the outputs as its ``expected``.
    samples: Sequence[Sample]
    values: Values
    #: How they were computed, for the report.
    method: str


def _alike(graph: OnnxModel, name: str) -> list[str]:
    """The nodes that are the same op with the same attributes and types, and so would fail as well."""
    node, types = graph.nodes[name], graph.typing.of
    same = (one for one in graph.nodes.values() if one.op_type == node.op_type and one.attribute == node.attribute)
    return [other.name for other in same if types[other.name].inputs == types[name].inputs]


class Sweeps:
    def __init__(self, session: Session, dataset: Dataset) -> None:
        self._session, self._dataset = session, dataset
        self._true_values: dict[tuple[Model, bool], TrueValues] = {}

    def limits(self, backend: str, device: str, own: Versions) -> Versions | None:
        """The highest versions, up to these, that the runtime takes."""
        with suppress(BackendError):
            return self._session.executor(backend).run(jobs.limits, backend, device, own)
        return None

    def culprits(
        self,
        model: Model,
        target: Target,
        samples: Sequence[Sample],
        opsets: dict[str, int],
        halved: Sequence[str] = (),
    ) -> Culprits:
        """The nodes that fail on the target. One that kills or spoils the worker costs one more pass."""
        assert model.graph
        folder, executor = self._session.workspace(), self._session.executor(target.backend, "", model.isolation)
        written, progress = plan.write(model.graph, folder, opsets), os.path.join(folder, "progress")
        fatal: dict[str, Failure] = {}
        for _ in range(_MOST_PASSES):
            try:
                return executor.run(jobs.culprits, written, target, samples, progress, fatal, halved)
            except BackendError as error:
                noted = files.read_bytes(progress) if os.path.exists(progress) else b""
                last, last_error = noted.partition(b"\0")[0].decode(errors="replace"), error
                # A kill from outside, as for memory, is not the node's doing.
                if not error.is_fatal or error.transient or last not in model.graph.nodes or last in fatal:
                    break
                failure = Failure(error.stage or "run", error.message, status=error.status)
                fatal.update(dict.fromkeys(_alike(model.graph, last), failure))
        return Culprits({name: (failure, samples[0]) for name, failure in fatal.items()}, {}, last_error)

    def intermediates(self, model: Model, target: Target, sample: Sample) -> Intermediates:
        """Raises ``BackendError`` if the worker dies."""
        assert model.graph
        folder, executor = self._session.workspace(), self._session.executor(target.backend, "", model.isolation)
        found = executor.run(jobs.intermediates, plan.write(model.graph, folder), target, sample.inputs, folder)
        return found._replace(tensors=[one._replace(place=model.graph.label(one.place)) for one in found.tensors])

    def _on_runtime(self, model: Model, samples: Sequence[Sample], ranges: bool, widen: bool) -> Values | None:
        backend, device = jobs.STEADY
        assert model.graph
        if self._session.backend(backend).why_unavailable(device):
            return None
        limits = self.limits(backend, device, Versions(7, {"": model.graph.opsets.get("", 13)}))
        written = plan.write(model.graph, self._session.workspace(), limits.opsets if limits else None)
        with suppress(BackendError):
            executor = self._session.executor(backend, "", model.isolation)
            return executor.run(jobs.compute, written, samples, ranges, widen)
        return None

    def compute(self, model: Model, samples: Sequence[Sample], ranges: bool = False, widen: bool = False) -> TrueValues:
        """If the stack cannot do it, ONNX's evaluator does it here. ``widen`` reads float16 as float32."""
        assert model.graph
        found = self._on_runtime(model, samples, ranges, widen)
        if found and (not found.inexact or self._session.stack.packages.get("onnx") == onnx.__version__):
            method = f"the original, node by node on {BACKENDS[jobs.STEADY[0]].title}"
            return TrueValues(samples, found, f"{method} and on numpy references" if found.used_references else method)
        found = jobs.compute(plan.write(model.graph, self._session.workspace()), samples, ranges, widen, runtime=False)
        return TrueValues(samples, found, "the original on ONNX's reference evaluator")

    def true_values(self, model: Model, ranges: bool = False) -> TrueValues:
        """On a few samples. With ``ranges``, also what float16 would do to each node."""
        if (model, ranges) not in self._true_values:
            samples = self._dataset.redirected(self._dataset.few())
            self._true_values[model, ranges] = self.compute(model, samples, ranges)
        return self._true_values[model, ranges]
