"""Record each op that a watcher sees, with its dtype and its place, for a machine that is not here."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch

from probes import dtypes
from probes.api.op_uses import DTYPE_OP, MOVE, OpUse, OpUses
from probes.backends.torch.kernels import Kernels, is_storage, kernel_of
from probes.backends.torch.modes import Handler
from probes.backends.torch.notes import Notes
from probes.backends.torch.retry import name_of, tensors_in
from probes.backends.torch.stand_in_device import StandInDevice

_ON_BOOLEANS = {f"bitwise_{word}": f"logical_{word}" for word in ("and", "or", "xor", "not")}
_REAL_PARTS = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}


def _dtype_of(kernel: str, given: list[torch.Tensor], results: list[torch.Tensor]) -> str:
    """The one that it computes in. A transform's cell is named for the parts of its complex numbers."""
    tensors = [*results[:1], *sorted(given, key=lambda tensor: not tensor.ndim)]
    if is_storage(kernel) or kernel.startswith("_fft"):
        return dtypes.canonical(_REAL_PARTS.get(tensors[0].dtype, tensors[0].dtype))
    inexact = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    whole = [tensor for tensor in (*given[:1], *tensors) if tensor.dtype != torch.bool]
    keeps_bool = kernel != "where" and given and given[0].dtype == torch.bool
    return dtypes.canonical((inexact or (given if keeps_bool else whole) or tensors)[0].dtype)


class OpRecorder:
    """``device`` is the kind that the model would be on there. ``on_use`` hears of each new use."""

    def __init__(self, notes: Notes, device: str, on_use: Callable[[OpUse], None] = lambda use: None) -> None:
        self._notes, self._kernels, self._on_use = notes, Kernels(), on_use
        self.stand_in = None if device == "cpu" else StandInDevice(device, notes)
        self._uses: dict[OpUse, None] = {}

    @property
    def uses(self) -> list[OpUse]:
        return list(self._uses)

    def _keep(self, use: OpUse) -> None:
        if use not in self._uses:
            self._uses[use] = None
            self._on_use(use)

    def record(self, name: str, op: str, dtype: str, stays_on_cpu: bool = False, needs_gradient: bool = False) -> None:
        module, where = self._notes.place()
        self._keep(OpUse(name, op, dtype, module, where[:1], stays_on_cpu, needs_gradient))

    def mark_on_device(self, named: dict[str, torch.Tensor]) -> None:
        """As ``.to(device)`` would. The first of each dtype stands for the others."""
        if self.stand_in:
            self.stand_in.mark_on_device(named.values())
            for dtype, name in {tensor.dtype: name for name, tensor in reversed(named.items())}.items():
                self._keep(OpUse(MOVE, DTYPE_OP, dtypes.canonical(_REAL_PARTS.get(dtype, dtype)), name))

    def _call(self, run: Handler, function: Any, args: Any, kwargs: Any) -> Any:
        """A function that is refused here before it reaches a kernel is run again in float32, which would hide it."""
        known, result = self._notes.count, run(function, args, kwargs)
        for fault in self._notes.faults[known:] if self._notes.count > known else ():
            if fault.kind == "no-kernel" and fault.op == name_of(function):
                on_cpu = self.stand_in is not None and not any(
                    map(self.stand_in.is_on_device, tensors_in((args, kwargs)))
                )
                self.record(fault.op, self._kernels.op_for(fault.op, ""), fault.dtype, on_cpu)
        return result

    def _op(self, run: Handler, op: Any, args: Any, kwargs: Any) -> Any:
        given, result = tensors_in((args, kwargs)), run(op, args, kwargs)
        kernel, results, function = kernel_of(op, args, kwargs), tensors_in(result), self._notes.running.function
        if kernel and (given or results) and torch._C._current_autograd_node() is None:
            dtype = _dtype_of(kernel, given, results)
            cell_op = self._kernels.op_for(function, _ON_BOOLEANS.get(kernel, kernel) if dtype == "bool" else kernel)
            name = cell_op or kernel
            if cell_op == DTYPE_OP:
                name = function if function and not function.startswith("__") else MOVE
            stays_on_cpu = self.stand_in is not None and not self.stand_in.runs_there(op, given)
            trains = torch.is_grad_enabled() and any(one.requires_grad for one in given) and cell_op != DTYPE_OP
            self.record(name, cell_op, dtype, stays_on_cpu, trains)
        return result

    def around_calls(self, run: Handler) -> Handler:
        recorded = partial(self._call, run)
        return partial(self.stand_in.call, recorded) if self.stand_in else recorded

    def around_ops(self, run: Handler) -> Handler:
        recorded = partial(self._op, run)
        return partial(self.stand_in.op, recorded) if self.stand_in else recorded


def recorded_for(device: str, record: Callable[[str], OpUses]) -> OpUses:
    """``record`` runs a pass for a device. A model may need the real one, as for a CUDA stream or a generator."""
    found = record(device)
    if not found.stopped_by or device == "cpu" or (plain := record("cpu")).stopped_by:
        return found
    detail = f"its code for {device} cannot run here, so only the ops of its code for the CPU were held against it"
    unexamined = found.stopped_by._replace(kind="not-examined", detail=f"{detail}. {found.stopped_by.detail}")
    return OpUses(plain.uses, [*plain.faults, *found.of_placement, unexamined])
