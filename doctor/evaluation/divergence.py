"""Name the first node or module at which a result leaves the original."""

from contextlib import suppress

from doctor.evaluation.criteria import Miss
from doctor.evaluation.reference import Reference
from doctor.evaluation.sweeps import Sweeps
from doctor.models.model import Model
from matrix.session import Session
from probes.api.behaviour import Intermediate
from probes.api.errors import BackendError
from probes.api.models import MODULE, Target
from probes.api.trials import Sample
from probes.backends import BACKENDS, reference_backend
from probes.runtime.divergence import Recording, first_difference


def _recording(session: Session, sweeps: Sweeps, model: Model, target: Target, sample: Sample) -> Recording | None:
    """From the nearest form of the model whose values can be read: a graph node by node, or a module."""
    backend = BACKENDS[BACKENDS[target.backend].runtime]
    for form in model.lineage:
        if form.graph and backend.runs_nodes and form.dtype == model.dtype:
            return Recording.load(sweeps.intermediates(form, target._replace(backend=backend.name), sample))
        if form.spec.format == MODULE and backend is reference_backend(MODULE):
            executor, folder = session.executor(backend.name, "", form.isolation), session.workspace()
            return Recording.load(executor.run(backend.intermediates, form.spec, target, sample.inputs, folder))
    return None


def locate(reference: Reference, model: Model, target: Target, miss: Miss) -> Intermediate | None:
    """None if the values of one of the two cannot be read, or if it is right when it runs a node at a time."""
    session, sweeps = reference.session, reference.sweeps
    with suppress(BackendError):
        if other := _recording(session, sweeps, model, target, miss.sample):
            original = _recording(session, sweeps, reference.model, reference.target, reference.own_sample(miss.sample))
            return first_difference(original, other, miss.output, miss.least_db) if original else None
    return None
