"""Under ``--for``: let a program believe in the other machine's accelerator, and record its ops."""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch
from torch.utils._pytree import tree_flatten

from probes.backends.torch.op_recorder import OpRecorder
from probes.backends.torch.stand_in_device import ACCELERATORS, StandInDevice
from probes.runtime import user_code
from probes.watch import events
from probes.watch.program import Program
from probes.watch.torch.watcher import ProgramWatcher


def _answer_own_code(program: Program, owner: Any, name: str, answer: object) -> None:
    """A library that believed it would call the device's driver."""

    def ask(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return answer if user_code.is_the_programs(sys._getframe(2)) else original(*args, **kwargs)

    program.wrap(owner, name, ask)


def _load_to_the_device(program: Program, stand_in: StandInDevice) -> None:
    def load(original: Callable[..., Any], /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_there = isinstance(map_location, (str, torch.device)) and torch.device(map_location).type in ACCELERATORS
        loaded = original(f, "cpu" if is_there else map_location, *args, **kwargs)
        leaves = tree_flatten(loaded.state_dict() if isinstance(loaded, torch.nn.Module) else loaded)[0]
        stand_in.mark_on_device(leaf for leaf in leaves if is_there and isinstance(leaf, torch.Tensor))
        return loaded

    program.wrap(torch, "load", load)


def recorder_for(machine: events.OtherMachine, program: Program, watcher: ProgramWatcher) -> OpRecorder:
    def autocast_dtype() -> str:
        return watcher.thread.cuda_autocast_dtype if machine.device == "cuda" else ""

    recorder = OpRecorder(watcher.notes, machine.device, program.emit, autocast_dtype)
    for kind in ACCELERATORS:
        for owner in filter(None, (getattr(torch, kind, None), getattr(torch.backends, kind, None))):
            _answer_own_code(program, owner, "is_available", kind == machine.device)
            _answer_own_code(program, owner, "device_count", int(kind == machine.device))
    _answer_own_code(program, torch.cuda, "is_bf16_supported", machine.device == "cuda" and machine.has_bfloat16)
    if recorder.stand_in:
        _load_to_the_device(program, recorder.stand_in)
    return recorder
