"""Put the watcher into torch, once the program has imported it."""

from __future__ import annotations

import atexit
import functools
import sys
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import ModuleType
from typing import Any, Callable

import torch

from probes.runtime import user_code
from probes.watch import events
from probes.watch.imports import ImportHooks
from probes.watch.program import Program
from probes.watch.torch import modes
from probes.watch.torch.export import export
from probes.watch.torch.scaling import Scaling
from probes.watch.torch.steps import Steps
from probes.watch.torch.watcher import ProgramWatcher

#: They have a fused path, which they leave for any function mode.
_WITH_FAST_PATHS = ("torch.nn.modules.activation", "torch.nn.modules.transformer")


def _watch_training(program: Program, watcher: ProgramWatcher, steps: Steps) -> None:
    hooked = torch.optim.Optimizer.profile_hook_step
    torch.optim.Optimizer.profile_hook_step = staticmethod(lambda step: hooked(program.wrapped(step, steps.step)))
    scaling, scaler = Scaling(program, watcher, steps), getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    program.wrap(scaler, "scale", scaling.scale)
    program.wrap(scaler, "_unscale_grads_", scaling.unscale)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        program.wrap(torch.nn.utils, name, scaling.clip)


def _follow_cuda_autocast(watcher: ProgramWatcher) -> None:
    """Without a GPU torch switches it off, and forgets that it was asked for.

    Only ``__new__`` is set on the class, since TorchScript compiles its other methods.
    """

    @functools.lru_cache(maxsize=None)
    def followed(kind: Any, is_enabled: bool) -> Any:
        def enter(self: Any) -> Any:
            self.outer_count, watcher.thread.cuda_autocasts = watcher.thread.cuda_autocasts, int(is_enabled)
            return kind.__enter__(self)

        def leave(self: Any, *error: Any) -> Any:
            watcher.thread.cuda_autocasts = self.outer_count
            return kind.__exit__(self, *error)

        return type(kind.__name__, (kind,), {"__enter__": enter, "__exit__": leave})

    def new(kind: Any, *args: Any, **kwargs: Any) -> Any:
        names = ("enabled",) if kind is torch.cuda.amp.autocast else ("device_type", "dtype", "enabled")
        given = {"device_type": "cuda" if kind is torch.cuda.amp.autocast else "", **dict(zip(names, args)), **kwargs}
        is_lost = given["device_type"] == "cuda" and not torch.cuda.device_count()
        return object.__new__(followed(kind, bool(given.get("enabled", True))) if is_lost else kind)

    torch.autocast.__new__ = staticmethod(new)


def _keep_fast_paths() -> None:
    original = torch.overrides.has_torch_function

    def has_torch_function(operands: Any) -> bool:
        if sys._getframe(1).f_globals.get("__name__") not in _WITH_FAST_PATHS:
            return original(operands)
        with modes.lifted():
            return original(operands)

    torch.overrides.has_torch_function = has_torch_function
    torch.jit._builtins._register_builtin(has_torch_function, "aten::has_torch_function")


def _compile(program: Program, original: Callable[..., Any], /, model: Any = None, **options: Any) -> Any:
    """The compiler cannot see through the watcher. So the code runs as it is written, or under ``--fix`` unwatched."""
    if model is None:
        return partial(_compile, program, original, **options)
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    must_compile = program.orders.fix or (caller.startswith("torch.") and caller != "torch.nn.modules.module")
    compiled = program.unwatched(original, model, **options)
    if not isinstance(compiled, torch.nn.Module):
        return program.wrapped(compiled, program.unwatched) if must_compile else model
    if compiled is not model:
        compiled.forward = program.wrapped(compiled.forward, program.unwatched) if must_compile else model.__call__
    return compiled


def _notice_asking_for_the_gpu(program: Program) -> None:
    told: set[bool] = set()

    def is_available(original: Callable[[], bool]) -> bool:
        by_own_code = user_code.is_own(caller := sys._getframe(2)) and "-packages" not in caller.f_code.co_filename
        if not (answer := original()) and by_own_code not in told:
            told.add(by_own_code)
            program.tell(events.AskedForGpu(program.lines(), by_own_code))
        return answer

    program.wrap(torch.cuda, "is_available", is_available)


def install(program: Program, hooks: ImportHooks) -> None:
    watcher = ProgramWatcher(program)
    steps = Steps(program, watcher)

    def watching() -> AbstractContextManager[None]:
        if program.orders.fix:
            return modes.pushed(modes.ProgramFunctions(watcher.call_to_fix, steps.backward))
        return modes.pushed(modes.ProgramFunctions(watcher.call, steps.backward), modes.ProgramOps(watcher.op))

    def stand_aside(names: tuple[str, ...], module: ModuleType) -> None:
        for name in names:
            program.wrap(module, name, program.unwatched)

    _watch_training(program, watcher, steps)
    _keep_fast_paths()
    if not program.orders.fix:
        _follow_cuda_autocast(watcher)
    if program.orders.has_gpu:
        _notice_asking_for_the_gpu(program)
    program.wrap(torch, "compile", partial(_compile, program))
    stand_aside(("trace", "trace_module", "freeze", "optimize_for_inference"), torch.jit)
    hooks.after("torch.export", partial(stand_aside, ("export", "export_for_training")))
    hooks.after("torch.onnx", lambda module: program.wrap(module, "export", partial(export, program)))
    program.on_pause.append(modes.lifted)
    program.in_threads.append(watching)
    program.at_end += [watcher.numbers.judge_unread, steps.tell_progress]
    undo = ExitStack()
    undo.enter_context(watching())
    atexit.register(undo.close)
