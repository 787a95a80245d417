"""Run the original on every call, and refuse what gives nothing to compare with."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from doctor.checking import faults
from doctor.checking.bench import Bench
from doctor.checking.reference import home_of, reference
from doctor.checking.survey import Surveyor
from doctor.models.inputs import Calls
from doctor.optimizing.job import Job
from doctor.optimizing.track import Track
from doctor.report import ERROR, Finding
from doctor.wording import gist
from matrix.errors import UsageError, suggestion
from matrix.selection import Filters
from probes.models import calls


class Unverifiable(Exception):
    def __init__(self, why: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(why)
        self.findings = findings


def _unverifiable(job: Job, why: str, call: str) -> Unverifiable:
    """With what ``check`` finds on that call."""
    given, home = Calls([call], job.samples.made_up, 0, ""), home_of(job.model)
    survey = Surveyor(job.lab, job.model, given, Filters(*([part] for part in home)), job.logits).run()
    met = ((fault, verdict.path.id) for verdict in survey.verdicts for fault in (*verdict.faults, *verdict.warnings))
    where = f" on {job.samples.names[call]}" if call in job.samples.names else ""
    return Unverifiable(why + where, faults.fold(met, ERROR, "", given.made_up, job.lab.environment))


def _refuse_a_misfit(job: Job, bench: Bench, own: Sequence[str]) -> None:
    """If the model runs on some of the user's inputs, the others are to blame."""
    home = home_of(job.model)
    if job.samples.names and not job.lab.backend(home.backend).why_unavailable(home.device):
        trial = bench.trial(job.model, home)
        failed = [own[number] for number in trial.failed if number < len(own)]
        if 0 < len(failed) < len(own):
            name = job.samples.names[failed[0]]
            raise UsageError(f"{job.model.name} runs on other inputs, and not on {name}: {gist(trial.message, 300)}")


def track_for(job: Job) -> tuple[Track, list[str]]:
    """Gives the track that judges against the original, and the names of its outputs."""
    model, samples = job.model, job.samples
    if model.graph and model.graph.is_random:
        raise Unverifiable("it draws random numbers, so no result could be verified")
    own = [*samples.verification, *samples.calibration]
    bench = Bench(job.lab, Calls([*own, *samples.odd], samples.made_up, len(samples.odd), ""), job.logits)
    _refuse_a_misfit(job, bench, own)
    true = reference(bench, model, as_meant=True)
    if not true.outputs and model.graph:  # it may be only the odd calls that it does not take
        true = reference(Bench(job.lab, Calls(own, samples.made_up, 0, ""), job.logits), model, as_meant=True)
    track = Track(job, true.outputs)
    for call, expected in track.everything:
        if not true.outputs or not os.path.exists(expected):
            raise _unverifiable(job, "the original does not run", call)
        outputs = calls.load(expected)
        if any(np.isnan(values).any() for values in outputs.values() if values.dtype.kind == "f"):
            raise _unverifiable(job, "the original gives NaN", call)
    if not outputs:
        raise UsageError(f"{model.name} returns no tensor, so there is nothing to verify.")
    names = [value.name for value in model.graph.proto.graph.output] if model.graph else list(outputs)
    if unknown := [name for name in job.logits if name not in names]:
        hint = suggestion(unknown[0], names, f"It has: {', '.join(names)}.")
        raise UsageError(f"--logits: the model has no output '{unknown[0]}'. {hint}")
    return track, names
