"""Put the watcher into torch, once the program has imported it."""

from __future__ import annotations

import atexit
import sys
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import ModuleType
from typing import Any, Callable

import torch

from probes.api.faults import Fault
from probes.backends.torch.modes import Handler
from probes.backends.torch.retry import tensors_in
from probes.runtime import user_code
from probes.watch import events
from probes.watch.imports import ImportHooks
from probes.watch.program import Program
from probes.watch.torch import modes
from probes.watch.torch.absent_gpu import follow_cuda_autocast, stand_in_for_cuda
from probes.watch.torch.compiling import compile_unwatched
from probes.watch.torch.export import export
from probes.watch.torch.scaling import Scaling
from probes.watch.torch.steps import Steps
from probes.watch.torch.watcher import ProgramWatcher


def _watch_training(program: Program, watcher: ProgramWatcher, steps: Steps) -> None:
    hooked = torch.optim.Optimizer.profile_hook_step
    torch.optim.Optimizer.profile_hook_step = staticmethod(lambda step: hooked(program.wrapped(step, steps.step)))
    program.wrap(torch.optim.Optimizer, "__init__", steps.add_optimizer)
    scaling, scaler = Scaling(program, watcher, steps), getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    program.wrap(scaler, "scale", scaling.scale)
    program.wrap(scaler, "_unscale_grads_", scaling.unscale)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        program.wrap(torch.nn.utils, name, scaling.clip)


def _notice_asking_for_the_gpu(program: Program) -> None:
    told: set[bool] = set()

    def is_available(original: Callable[[], bool]) -> bool:
        by_own_code = user_code.is_the_programs(sys._getframe(2))
        if not (answer := original()) and by_own_code not in told:
            told.add(by_own_code)
            program.emit(events.AskedForGpu(program.lines(), by_own_code))
        return answer

    program.wrap(torch.cuda, "is_available", is_available)


def _follow_batches(program: Program, watcher: ProgramWatcher) -> None:
    """What is known of a NaN does not travel with it from a DataLoader's worker."""
    sent: set[Fault] = set()

    def fetch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        batch = original(*args, **kwargs)
        if watcher.non_finite.has_marks and torch.utils.data.get_worker_info():
            for fault in set(watcher.non_finite.causes_of(tensors_in(batch))) - sent:
                sent.add(fault)
                program.emit(events.NonFiniteSent(fault))
        return batch

    for kind in torch.utils.data._utils.fetch._BaseDatasetFetcher.__subclasses__():
        program.wrap(kind, "fetch", fetch)


def install(program: Program, hooks: ImportHooks) -> None:
    watcher = ProgramWatcher(program)
    steps, other_machine = Steps(program, watcher), program.config.other_machine
    call: Handler = watcher.call
    op: Handler = watcher.op
    if other_machine:
        from probes.watch.torch.other_machine import handlers_for

        call, op = handlers_for(other_machine, program, watcher)

    def watching() -> AbstractContextManager[None]:
        if program.config.fix:
            return modes.pushed(modes.ProgramFunctions(watcher.call_to_fix, steps.backward))
        return modes.pushed(modes.ProgramFunctions(call, steps.backward), modes.ProgramOps(op))

    def stand_aside(names: tuple[str, ...], module: ModuleType) -> None:
        for name in names:
            program.wrap(module, name, program.unwatched)

    _watch_training(program, watcher, steps)
    modes.keep_fast_paths()
    if not (other_machine and other_machine.device == "cuda"):
        stand_in_for_cuda(program, watcher)
    if not program.config.fix:
        follow_cuda_autocast(watcher)
        _follow_batches(program, watcher)
    if program.config.has_gpu and not other_machine:
        _notice_asking_for_the_gpu(program)
    program.wrap(torch, "compile", partial(compile_unwatched, program))
    stand_aside(("trace", "trace_module", "freeze", "optimize_for_inference"), torch.jit)
    hooks.after("torch.export", partial(stand_aside, ("export", "export_for_training")))
    hooks.after("torch.onnx", lambda module: program.wrap(module, "export", partial(export, program)))
    program.on_pause.append(modes.lifted)
    program.in_threads.append(watching)
    program.at_end += [watcher.judge_at_end, steps.emit_progress]
    undo = ExitStack()
    undo.enter_context(watching())
    atexit.register(undo.close)
