"""Under ``--for``: let a program believe in the other machine's accelerator, and record its ops."""

from __future__ import annotations

import inspect
import os
import sys
import warnings
from typing import Any, Callable

import torch
from torch.utils._pytree import tree_flatten

from probes.backends.torch.modes import Handler
from probes.backends.torch.op_recorder import OpRecorder
from probes.backends.torch.retry import tensors_in
from probes.backends.torch.stand_in_device import ACCELERATORS, StandInDevice
from probes.runtime import user_code
from probes.watch import events
from probes.watch.program import Program
from probes.watch.torch import cuda_autocast
from probes.watch.torch.watcher import ProgramWatcher


def _answer_own_code(program: Program, owner: Any, name: str, answer: object) -> None:
    """A library that believed it would call the device's driver."""

    def ask(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return answer if user_code.is_the_programs(sys._getframe(2)) else original(*args, **kwargs)

    program.wrap(owner, name, ask)


def _answer_questions(program: Program, machine: events.OtherMachine) -> None:
    for kind in ACCELERATORS:
        is_there = kind == machine.device
        answers: dict[str, object] = {"is_available": is_there, "device_count": int(is_there)}
        if is_there:
            answers.update(dict.fromkeys(("synchronize", "empty_cache", "set_device")), get_device_name=machine.name)
            answers.update(current_device=0, is_bf16_supported=machine.has_bfloat16)
        for owner in filter(None, (getattr(torch, kind, None), getattr(torch.backends, kind, None))):
            for name, answer in answers.items():
                _answer_own_code(program, owner, name, answer)


def _tensors_of(saved: Any) -> list[torch.Tensor]:
    leaves = tree_flatten(saved)[0]
    return tensors_in([leaf.state_dict() if isinstance(leaf, torch.nn.Module) else leaf for leaf in leaves])


def _follow_checkpoints(program: Program, stand_in: StandInDevice) -> None:
    """A tensor is loaded to the device that it was saved from. That is known of the files that this process wrote."""
    on_device: dict[object, list[bool]] = {}

    def key_of(file: Any) -> object:
        return os.path.abspath(file) if isinstance(file, (str, os.PathLike)) else id(file)

    def save(original: Callable[..., Any], /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        on_device[key_of(f)] = list(map(stand_in.is_on_device, program.unwatched(_tensors_of, obj)))
        return program.unwatched(original, obj, f, *args, **kwargs)

    def load(original: Callable[..., Any], /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_sent = isinstance(map_location, (str, torch.device)) and torch.device(map_location).type in ACCELERATORS
        loaded = program.unwatched(original, f, "cpu" if is_sent else map_location, *args, **kwargs)
        tensors, were_there = (
            program.unwatched(_tensors_of, loaded),
            on_device.get(key_of(f), []) if map_location is None else [],
        )
        stand_in.mark_on_device(
            tensors if is_sent else (one for one, was_there in zip(tensors, were_there) if was_there)
        )
        return loaded

    program.wrap(torch, "save", save)
    program.wrap(torch, "load", load)


def _keep_scalers_on(program: Program) -> None:
    """With no GPU, a scaler for CUDA switches itself off. From torch 2.3 on there is one for the CPU."""

    def start(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs)
        original(**{**given.arguments, "device": "cpu"})

    if hasattr(torch.amp, "GradScaler"):
        program.wrap(torch.amp.GradScaler, "__init__", start)


def _under_cuda_autocast(run: Handler, watcher: ProgramWatcher, stand_in: StandInDevice) -> Handler:
    def call(function: Any, args: Any, kwargs: Any) -> Any:
        dtype = watcher.thread.cuda_autocast_dtype
        if dtype and any(map(stand_in.is_on_device, tensors_in((args, kwargs)))):
            args, kwargs = cuda_autocast.cast(function, args, kwargs, getattr(torch, dtype))
        return run(function, args, kwargs)

    return call


def handlers_for(machine: events.OtherMachine, program: Program, watcher: ProgramWatcher) -> tuple[Handler, Handler]:
    """In place of the watcher's own: that of a function mode, and that of a dispatch mode."""
    recorder = OpRecorder(watcher.notes, machine.device, program.emit)
    call, stand_in = recorder.around_calls(watcher.call), recorder.stand_in
    _answer_questions(program, machine)
    if stand_in:
        _follow_checkpoints(program, stand_in)
    if stand_in and machine.device == "cuda":
        warnings.filterwarnings("ignore", ".*CUDA is not available")
        _keep_scalers_on(program)
        call = _under_cuda_autocast(call, watcher, stand_in)
    return call, recorder.around_ops(watcher.op)
