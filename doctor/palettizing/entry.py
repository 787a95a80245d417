"""``doctor optimize --backend coreml``."""

from __future__ import annotations

from doctor.checking import faults
from doctor.optimizing.goal import Goal
from doctor.optimizing.job import Job, Result
from doctor.optimizing.original import Unverifiable
from doctor.optimizing.track import Failed
from doctor.palettizing import target as targets
from doctor.palettizing.conversion import Converter, NotConverted
from doctor.palettizing.package import ask
from doctor.palettizing.palettizer import Palettizer, path_of
from doctor.report import ERROR
from doctor.wording import gist, some
from matrix.errors import UsageError
from matrix.lab import Lab
from probes.backends.coreml.targets import title
from probes.outcome import SKIPPED, WRONG


def check_order(lab: Lab, goal: Goal) -> None:
    """Refuse what cannot be done for any model."""
    targets.check(lab, goal)


def _dtypes(job: Job) -> list[str]:
    """float32 is the second try, unless the size is what matters."""
    if job.model.source["format"] != "torch":
        raise UsageError(f"Core ML converts from torch, and {job.model.name} is not a torch or Hugging Face model.")
    admitted = [dtype for dtype in ("float16", "float32") if job.filters.admit("coreml", "cpu", dtype)]
    if not admitted:
        raise UsageError("a Core ML package is in float16 or float32. For smaller weights, use --bits.")
    return admitted[:1] if job.goal.bits else admitted


def _in_dtype(job: Job, dtype: str, target: int, runs: bool) -> Result:
    try:
        return Palettizer(Converter(job, dtype, target).run(), target, runs).run()
    except NotConverted as failure:
        places = some(fault.label for fault in failure.faults if fault.label)
        path = path_of(dtype, failure.status, f"stopped by {places}" if places else gist(str(failure), 160))
        findings = faults.fold(((fault, path.id) for fault in failure.faults), ERROR, made_up=job.samples.made_up)
        return Result(f"does not convert for Core ML: {path.reason}", [path], None, findings)
    except Failed as failure:
        path = path_of(dtype, failure.status, gist(str(failure), 160))
        return Result(f"cannot be optimized for Core ML: {path.reason}", [path])


def optimize(job: Job) -> Result:
    first, *wider = _dtypes(job)
    runnable = ask(job.lab, "targets:newest_here", "Reading")
    target = targets.choose(job.lab, job.goal, runnable)
    if job.goal.dry_run:
        searches = job.goal.bits or job.goal.fidelity is not None
        reason = f"would be built for {title(target)}" + ", with a palette for each layer" * bool(searches)
        return Result("has 1 path worth building, of 1", [path_of(first, SKIPPED, reason, planned=True)])
    try:
        result = _in_dtype(job, first, target, runnable >= target)
        if result.chosen or not wider or result.paths[0].status != WRONG:
            return result
        second = _in_dtype(job, wider[0], target, runnable >= target)
    except Unverifiable as error:
        return Result(f"cannot be optimized: {error}", findings=error.findings)
    return second._replace(paths=[*second.paths, *result.paths])
