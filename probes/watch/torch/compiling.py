"""``torch.compile`` cannot see through the watcher. So its code runs as written, or under ``--fix`` unwatched."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, Callable

import torch

from probes.watch.program import Program


def compile_unwatched(program: Program, original: Callable[..., Any], /, model: Any = None, **options: Any) -> Any:
    if model is None:
        return partial(torch.compile, **options)
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    must_compile = program.config.fix or (caller.startswith("torch.") and caller != "torch.nn.modules.module")
    compiled = program.unwatched(original, model, **options)
    if not isinstance(compiled, torch.nn.Module):
        return program.wrapped(compiled, program.unwatched) if must_compile else model
    if compiled is not model:
        compiled.forward = program.wrapped(compiled.forward, program.unwatched) if must_compile else model.__call__
    return compiled
