"""The original's outputs, against which every other form of a model is judged."""

from __future__ import annotations

from typing import NamedTuple

from doctor.checking import values
from doctor.checking.bench import Bench, Target
from doctor.checking.scales import rounded_scales
from doctor.models.opened import Opened
from probes.sweep.jobs import STEADY


class Reference(NamedTuple):
    #: The prefix of the files. Empty if nothing here can compute them.
    outputs: str
    #: How they were got, for the report.
    method: str = ""


def home_of(model: Opened) -> Target:
    """The path on which the model is taken to be itself."""
    backend, device = STEADY if model.graph else (model.source["format"], "cpu")
    return Target(backend, device, model.dtype)


def reference(bench: Bench, model: Opened, as_meant: bool) -> Reference:
    """With ``as_meant``, scales that a converter rounded count with their first values."""
    home, graph = home_of(model), model.graph
    spoilt = as_meant and graph and any(rounded_scales(graph))
    if not spoilt and not bench.lab.backend(home.backend).why_unavailable(home.device):
        trial = bench.trial(model, home)
        if not trial.status or not graph:
            return Reference(trial.outputs, f"the original on {home.title}")
    found = values.evaluate(bench, model, widen=True)
    return Reference(found.outputs if found.exact else "", found.method)
