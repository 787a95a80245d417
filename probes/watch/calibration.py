"""Examine NNCF's calibration before it starts, and let it go on past what was found."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, Callable

import nncf

from probes.calibration import reading
from probes.calibration.examination import Examination, examine, model_in
from probes.calibration.wrappers import AttributeForwarder
from probes.watch import events
from probes.watch.imports import ImportHooks
from probes.watch.program import Program
from probes.wording import listed


def _overrides() -> Any:
    """It imports torch, which a program with another kind of model may lack."""
    return import_module("probes.calibration.overrides")


def _repair(found: Examination, model: Any, dataset: Any, undo: ExitStack) -> Iterator[str]:
    """Until ``undo`` is closed. Gives what was done."""
    if found.comparison and found.comparison.shows_harm:
        undo.enter_context(_overrides().removed(model))
        yield "Calibrated without the replaced forward"
    if found.missing and all(lack.owner for lack in found.missing):
        forwarder, transform = undo.enter_context(AttributeForwarder()), dataset._transform_func
        undo.callback(setattr, dataset, "_transform_func", transform)
        dataset._transform_func = lambda item: forwarder.run(transform, item, lambda: None)
        yield f"Passed on {listed(lack.attribute for lack in found.missing)} from the wrapped model"


def _quantize(program: Program, quantize: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    where = program.lines()
    with ExitStack() as undo:
        with program.examining("The calibration data was not checked"):
            given = inspect.signature(quantize).bind(*args, **kwargs)
            given.apply_defaults()
            model, dataset = model_in(given.arguments["model"]), given.arguments["calibration_dataset"]
            data, transform = reading.opened(dataset, None)
            found = examine(model, data, transform, given.arguments["subset_size"])
            program.emit(events.Calibrating(found, where))
            for summary in _repair(found, model, dataset, undo):
                program.emit(events.Repaired(summary, where))
        return program.unwatched(quantize, *args, **kwargs)


def _compress(program: Program, compress: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """NNCF 2's way to train with quantizers. It keeps its data in its configuration, so only the model is examined."""
    with program.examining("The model was not checked"):
        program.emit(events.Calibrating(Examination(_overrides().replaced(model)), program.lines()))
    return program.unwatched(compress, model, *args, **kwargs)


def install(program: Program, hooks: ImportHooks) -> None:
    def watch_training(module: ModuleType) -> None:
        program.wrap(module, "create_compressed_model", partial(_compress, program))

    for name in ("quantize", "quantize_with_accuracy_control"):
        program.wrap(nncf, name, partial(_quantize, program))
    program.wrap(nncf, "compress_weights", program.unwatched)
    hooks.after("nncf.torch", watch_training)
