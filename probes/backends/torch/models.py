"""Whole models in eager torch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from probes.api.errors import BackendError, stage
from probes.api.faults import Fault
from probes.api.models import ExportedProgram, HubModel, ModelSpec, ScriptedModel, Signature
from probes.api.op_uses import OpUses
from probes.backends.torch import axes, loaders
from probes.backends.torch.adapter import refuse_sparse
from probes.backends.torch.op_recorder import recorded_for
from probes.backends.torch.ops import to_numpy
from probes.backends.torch.preserve_state import weights_of
from probes.backends.torch.scan import Scan
from probes.runtime import hub_files, npz


def signature(model: ModelSpec, example: str, every_axis: bool) -> Signature:
    adapter = loaders.load(model)
    refuse_sparse(adapter)
    if adapter.example:
        npz.save(example, dict(zip(adapter.module.names, map(to_numpy, adapter.feedable_example()))))
    declares_axes = isinstance(model, ExportedProgram) or (isinstance(model, HubModel) and not model.recorded_arguments)
    inputs = adapter.inputs if declares_axes else axes.with_dynamic(adapter, every_axis)
    weights = [one for one in adapter.module.model.state_dict().values() if isinstance(one, torch.Tensor)]
    size = sum(one.numel() * one.element_size() for one in weights)
    commit = hub_files.commit_of(model) if isinstance(model, HubModel) else ""
    return Signature(tuple(inputs), (), adapter.dtype, size, adapter.task, commit)


def _scanned(model: ModelSpec, device: str, dtype: str, calls: Sequence[str], device_there: str = "") -> Scan:
    adapter = loaders.load(model, device)
    module = adapter.moved(device, dtype)
    mode = Scan(module.model, getattr(torch, dtype), device, device_there)
    for call in calls:
        tensors = adapter.tensors(npz.load(call), device, dtype)
        if mode.recorder:
            mode.recorder.mark_on_device({**weights_of(module.model), **dict(zip(module.names, tensors))})
        try:
            with stage("run"), torch.no_grad(), mode.watching():
                module.named(*tensors)
        except BackendError as error:
            if error.spoils_process:
                raise
            mode.note_failure(error.__cause__ or error)
            break
    return mode


def scan(model: ModelSpec, device: str, dtype: str, calls: Sequence[str]) -> list[Fault]:
    return _scanned(model, device, dtype, calls).faults


def op_uses(model: ModelSpec, device: str, dtype: str, calls: Sequence[str]) -> OpUses:
    """A saved graph names the CPU for every tensor that it makes, whatever its code said."""

    def record(device_there: str) -> OpUses:
        mode = _scanned(model, "cpu", dtype, calls, device_there)
        assert mode.recorder
        return OpUses(mode.recorder.uses, mode.faults)

    adapter, is_saved = loaders.load(model), isinstance(model, (ExportedProgram, ScriptedModel))
    found = recorded_for("cpu" if is_saved else device, record)
    if is_saved and device != "cpu":
        detail = "A saved graph does not show which tensors its code makes on the CPU. Check the module itself."
        found = found._replace(faults=[*found.faults, Fault("not-examined", detail)])
    wide_inputs = [name for name, one in zip(adapter.module.names, adapter.example) if one.dtype == torch.float64]
    return found._replace(came_in_float64=[*adapter.came_in_float64, *wide_inputs])


class _Functions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(re.sub("^(fft|linalg|special)_", "", getattr(function, "__name__", "").strip("_")))
        return function(*args, **(kwargs or {}))


def functions(model: ModelSpec, call: str) -> list[str]:
    """The names of the torch functions that a call uses, as far as it gets."""
    adapter, mode = loaders.load(model), _Functions()
    tensors = adapter.tensors(npz.load(call))
    with suppress(Exception), torch.no_grad(), mode:
        adapter.module.named(*tensors)
    return sorted(mode.names | ({"matmul"} if "linear" in mode.names else set()))
