"""``torch.compile`` cannot see through the watcher. So its code runs as written, or under ``--fix`` unwatched."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, Callable

import torch

from probes.api.faults import Fault
from probes.watch import events
from probes.watch.program import Program


def compile_unwatched(program: Program, original: Callable[..., Any], /, model: Any = None, **options: Any) -> Any:
    if model is None:
        return partial(torch.compile, **options)
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    must_compile = program.config.fix or (caller.startswith("torch.") and caller != "torch.nn.modules.module")
    if not must_compile:
        why = "What torch.compile got ran as it is written, so the compiler was not tried. Under --fix it is."
        program.emit(events.FaultFound(Fault("not-examined", why, where=program.lines())))
    compiled = program.unwatched(original, model, **options)
    if not isinstance(compiled, torch.nn.Module):
        return program.wrapped(compiled, program.unwatched) if must_compile else model
    if compiled is not model:
        compiled.forward = program.wrapped(compiled.forward, program.unwatched) if must_compile else model.__call__
    return compiled
