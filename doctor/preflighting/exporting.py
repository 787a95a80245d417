"""Try a live model on a backend as ``doctor check`` would. Only the export runs in this process."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

from doctor.checking import faults
from doctor.checking.attempt import Attempts
from doctor.checking.bench import Bench, Target
from doctor.models.inputs import Calls
from doctor.models.live import run_here
from doctor.models.opened import Opened, workspace
from doctor.report import ERROR, WARNING, Finding, Path
from matrix.jobs import Reply
from matrix.lab import Lab

_LENDING = "probes.backends.torch.lending"


class _HomeBench(Bench):
    """A live model cannot travel, so the jobs on it run here. Those on what it was exported to go to workers."""

    def job(self, backend: str, name: str, model: Opened, /, **arguments: Any) -> Reply:
        if model.source.get("kind") != "live":
            return super().job(backend, name, model, **arguments)
        reply = run_here(f"{_LENDING}:run" if name == "probes.models.trial:run" else name, arguments)
        if reply.status == ERROR:
            raise RuntimeError(reply.message)
        return reply


def tried(
    lab: Lab, model: object, example: object, dtype: str, device: str, target: Target
) -> tuple[Path, list[Finding]]:
    """``dtype`` and ``device`` are those in which torch exports it."""
    call = os.path.join(workspace(lab), "0.npz")
    with import_module(_LENDING).lent(model, example, dtype, device, call) as (source, subject):
        opened = Opened(type(model).__name__, source, subject.inputs, dtype, example=call)
        verdict = Attempts(_HomeBench(lab, Calls([call], False, 0, "")), opened, thorough=True).run(target)
    found = faults.fold(((fault, verdict.path.id) for fault in verdict.faults), ERROR, environment=lab.environment)
    return verdict.path, found + faults.fold(((fault, verdict.path.id) for fault in verdict.warnings), WARNING)
