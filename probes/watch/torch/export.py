"""Have the command hold an ONNX export against the module that it was made from, on other inputs too."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import torch

from probes.backends.torch import live
from probes.watch import events
from probes.watch.program import Program


def _example_of(model: torch.nn.Module, args: Any, kwargs: dict[str, Any] | None) -> Any:
    """As the exporter reads it: a last dict holds keywords. Its inputs come in the order of ``forward``."""
    args = tuple(args) if isinstance(args, (tuple, list)) else (args,)
    if not kwargs and args and isinstance(args[-1], dict):
        args, kwargs = args[:-1], args[-1]
    if not kwargs:
        return args
    signature = inspect.signature(model.forward)
    named: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        named.update(value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value})
    return named


def _file_of(program: Program, target: Any, result: Any) -> str:
    if hasattr(target, "getvalue"):
        return program.as_file(target.getvalue())
    if hasattr(target, "flush"):
        target.flush()
        return program.as_file(target.name)
    if target is None:
        result.save(target := program.new_file())
    return program.as_file(target)


def export(program: Program, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result, where = program.unwatched(original, *args, **kwargs), program.lines()
    if program.config.fix:
        return result
    with program.examining("The export was not checked"):
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        model = given["model"]
        if not isinstance(model, torch.nn.Module) or "TRAINING" in str(given.get("training")):
            raise ValueError("only a module that is exported for inference can be compared with its export")
        example = _example_of(model, given.get("args", ()), given.get("kwargs"))
        with live.in_place(model, example, None, None, trains=False) as spec:
            program.ask(events.Exported(_file_of(program, given.get("f"), result), type(model).__name__, spec, where))
    return result
