"""The tensors that a module computes from its inputs, each with its module, its op and the user's line."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from probes.api.behaviour import Intermediates
from probes.api.errors import stage
from probes.api.faults import SourceLine
from probes.api.models import ModelSpec
from probes.backends.torch import loaders
from probes.backends.torch.adapter import FlatModule
from probes.backends.torch.module_tracker import ModuleTracker
from probes.backends.torch.ops import to_numpy
from probes.backends.torch.retry import name_of, tensors_in
from probes.backends.torch.seeding import seed
from probes.runtime import npz, user_code
from probes.runtime.divergence import Recording


class _ValueRecorder(TorchFunctionMode):
    def __init__(self, module: FlatModule) -> None:
        super().__init__()
        self.recording, self.tracker, self.positions = Recording(), ModuleTracker(module.model), WeakIdKeyDictionary()

    def _add(self, tensor: torch.Tensor, op: str, parents: Sequence[int], where: tuple[SourceLine, ...]) -> None:
        if tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta):
            self.positions[tensor] = self.recording.add(
                self.tracker.here().module, op, to_numpy(tensor), parents, where
            )

    def _aliases(self, view: torch.Tensor) -> list[torch.Tensor]:
        """The other tensors that a write to it changes."""
        if view._base is None:
            return []
        return [one for one in self.positions if one is not view and (one is view._base or one._base is view._base)]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), name_of(function)
        parents = [self.positions[one] for one in tensors_in((args, kwargs)) if one in self.positions]
        where = user_code.own_lines(sys._getframe(1))
        for tensor in tensors_in(args[:1] if name == "__setitem__" else result):
            self._add(tensor, name.strip("_"), parents, where)
            if name.endswith("_") and args and tensor is args[0]:
                for alias in self._aliases(tensor):
                    self._add(alias, name.strip("_"), [self.positions[tensor]], where)
        return result


def record(module: FlatModule, tensors: Sequence[torch.Tensor]) -> Recording:
    recorder = _ValueRecorder(module)
    seed(tensors=tensors)
    with torch.no_grad(), recorder:
        outputs = module.named(*tensors)
    recorder.recording.outputs = {
        name: recorder.positions[one] for name, one in outputs.items() if one in recorder.positions
    }
    return recorder.recording


def of_model(model: ModelSpec, device: str, dtype: str, call: str, folder: str) -> Intermediates:
    adapter = loaders.load(model, device)
    with stage("run"):
        return record(adapter.moved(device, dtype), adapter.tensors(npz.load(call), device, dtype)).save(folder)
