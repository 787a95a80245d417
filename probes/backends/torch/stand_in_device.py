"""Play an absent accelerator on the CPU: tensors keep their real values, and each is marked as there or not.

The mark is on the storage, so views share it. The ``meta`` device would show the same faults, but it stops at the
first ``item()`` or ``nonzero()``.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from probes.api.wire import ROOT
from probes.backends.torch.modes import Handler
from probes.backends.torch.notes import Notes
from probes.backends.torch.retry import name_of, tensors_in

ACCELERATORS = ("cuda", "mps", "xpu")
#: What torch's own Python is told, since with the real name it would call the absent library.
_FOR_TORCH = torch.device("cpu", 7)
#: These take their result's device from a tensor that they are given.
_LIKE_OTHER = {"to": 1, "type_as": 1, "new_tensor": 0, "new": 0}
#: These ops take tensors from both sides.
_CROSSING = ("copy_", "_ctc_loss", "_pack_padded_sequence", "_has_compatible_shallow_copy_type", "is_same_size", "set_")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_CPU_NAMESPACES = ("quantized", "mkldnn", "onednn")
_FEWEST_TO_PRUNE = 4096


class _Call(threading.local):
    #: A function that Python called is running, and one of its operands is on the device.
    is_running = has_operand_there = False
    #: Whether its results go to the device, if it names a place.
    sends_there: bool | None = None


def _storage_of(tensor: torch.Tensor) -> Any:
    """None for a sparse, lazy or wrapped tensor."""
    try:
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage()
    except (RuntimeError, ValueError):
        return None


def _asking_module() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    return str((frame.f_back or frame).f_globals.get("__name__"))


class StandInDevice:
    """``call`` and ``op`` go around the handlers of a function mode and of a dispatch mode."""

    def __init__(self, kind: str, notes: Notes) -> None:
        self.kind, self._notes, self._call = kind, notes, _Call()
        self._storages: dict[int, StorageWeakRef] = {}
        self._prune_at = _FEWEST_TO_PRUNE

    def mark_on_device(self, tensors: Iterable[torch.Tensor]) -> None:
        """A weak reference keeps a storage's address from being used again."""
        for storage in map(_storage_of, tensors):
            if storage is not None and storage._cdata not in self._storages:
                self._storages[storage._cdata] = StorageWeakRef(storage)
        if len(self._storages) > self._prune_at:
            self._storages = {key: one for key, one in list(self._storages.items()) if not one.expired()}
            self._prune_at = max(2 * len(self._storages), _FEWEST_TO_PRUNE)

    def is_on_device(self, tensor: torch.Tensor) -> bool:
        return (storage := _storage_of(tensor)) is not None and storage._cdata in self._storages

    def _is_left_behind(self, tensor: torch.Tensor) -> bool:
        """A single number may meet tensors anywhere."""
        return (
            tensor.ndim > 0 and tensor.numel() > 0 and _storage_of(tensor) is not None and not self.is_on_device(tensor)
        )

    def _answer(self, name: str, tensor: torch.Tensor) -> Any:
        """To a question about where a tensor on the device is. None if the true answer is to be given."""
        package = (asking := _asking_module()).partition(".")[0]
        if package == ROOT or asking == "torch.utils.checkpoint":  # it compares the answers of two passes
            return None
        if package == "torch":
            return _FOR_TORCH if name == "device" else None
        if name == "type":
            return str(tensor.type()).replace("torch.", f"torch.{self.kind}.")
        return {"device": torch.device(self.kind, 0), "get_device": 0}.get(name, name == f"is_{self.kind}")

    def _is_there(self, function: Any, device: Any) -> bool:
        place = torch.device(self.kind, device) if isinstance(device, int) else torch.device(device)
        if place.type in ACCELERATORS and place.type != self.kind:
            fault = self._notes.here("other-device", name_of(function), f"it asks for {place.type}")
            self._notes.keep(fault._replace(device=place.type))
        return place.type in ACCELERATORS or place == _FOR_TORCH

    def _destination(self, function: Any, args: Any, kwargs: Any) -> tuple[bool | None, Any, Any, Any]:
        """Whether a call sends its result to the device, if it names a place, and the same call for the CPU."""
        name = name_of(function)
        if name in (*ACCELERATORS, "cpu"):
            return self._is_there(function, name), torch.Tensor.cpu, args[:1], {}
        if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
            return self._is_there(function, kwargs["device"]), function, args, {**kwargs, "device": "cpu"}
        if name == "type" and len(args) > 1 and not isinstance(args[1], torch.dtype):  # such as torch.cuda.FloatTensor
            *places, kind = (args[1] if isinstance(args[1], str) else f"{args[1].__module__}.{args[1].__name__}").split(
                "."
            )
            return (
                self._is_there(function, places[-1].replace("torch", "cpu")),
                function,
                (args[0], f"torch.{kind}"),
                {},
            )
        if name in ("tensor", "as_tensor") and args and not isinstance(args[0], torch.Tensor):
            return False, function, args, kwargs
        second = args[1] if name == "to" and len(args) > 1 else None
        if type(second) in (str, int, torch.device) and str(second) != "meta":
            return self._is_there(function, second), function, (args[0], "cpu", *args[2:]), kwargs
        other = args[_LIKE_OTHER[name]] if len(args) > _LIKE_OTHER.get(name, len(args)) else None
        return self.is_on_device(other) if isinstance(other, torch.Tensor) else None, function, args, kwargs

    def _moved(self, result: Any, there: bool, given: list[torch.Tensor]) -> Any:
        """On the CPU, a move gives the very same tensor back."""
        if not isinstance(result, torch.Tensor) or self.is_on_device(result) == there or _storage_of(result) is None:
            return result
        result = result.clone() if any(result is one for one in given) else result
        self.mark_on_device([result] if there else [])
        return result

    def _note_refusal(self, name: str, args: Any, kwargs: Any, runs_there: bool) -> None:
        """Of a call that takes something only from the CPU, or only from the device."""
        if not runs_there:
            return
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            self._notes.note("not-for-numpy", "numpy", f"the tensor is on {self.kind}", ".cpu()")
        elif name == "pin_memory" or (name == "_pack_padded_sequence" and self.is_on_device(args[1])):
            self._notes.note(
                "needs-cpu", name, f"{'the tensor is' if name == 'pin_memory' else 'its lengths are'} on {self.kind}"
            )
        elif kwargs.get("generator") is not None and kwargs["generator"].device.type == "cpu":
            self._notes.note("device-mismatch", name, f"it draws on {self.kind} from a generator on the CPU", self.kind)

    def call(self, run: Handler, function: Any, args: Any, kwargs: Any) -> Any:
        name, given, state = name_of(function), tensors_in((args, kwargs)), self._call
        if function is torch.device or name == "_parse_to":
            return run(function, args, kwargs)
        has_operand_there = any(map(self.is_on_device, given))
        is_question = name in ("device", "get_device", "is_cpu", *(f"is_{kind}" for kind in ACCELERATORS))
        is_question = is_question or (name == "type" and len(args) == 1 and not kwargs)
        if has_operand_there and is_question and (answer := self._answer(name, args[0])) is not None:
            return answer
        there, function, args, kwargs = self._destination(function, args, kwargs)
        self._note_refusal(name, args, kwargs, has_operand_there if there is None else there)
        if name == "pin_memory":
            return args[0]
        before = state.is_running, state.has_operand_there, state.sends_there
        state.is_running, state.has_operand_there, state.sends_there = True, has_operand_there, there
        try:
            result = run(function, args, kwargs)
            if name == "grad" and has_operand_there:  # a gradient is where its tensor is, whatever computed it
                self.mark_on_device(tensors_in(result))
            return result if there is None else self._moved(result, there, given)
        finally:
            state.is_running, state.has_operand_there, state.sends_there = before

    def _note_meeting(self, name: str, args: Any, given: list[torch.Tensor]) -> None:
        if name in _INDEXING and self.is_on_device(args[0]):  # the indices may come from the CPU
            given = tensors_in((args[0], args[2:]))
        if name not in _CROSSING and any(map(self.is_on_device, given)) and any(map(self._is_left_behind, given)):
            message = f"it gets tensors on {self.kind} and on the CPU"
            self._notes.note("device-mismatch", name, message, self.kind)

    def runs_there(self, op: Any, given: list[torch.Tensor]) -> bool:
        """An op with no operands that Python did not call is TorchScript's, whose choice of device is not seen."""
        state = self._call
        if state.sends_there is not None:
            return state.sends_there
        if name_of(op) == "lift_fresh":  # it has just been made from a list or an array
            return state.has_operand_there
        if given:
            return any(map(self.is_on_device, given))
        return state.has_operand_there if state.is_running else torch._C._current_autograd_node() is None

    def op(self, run: Handler, op: Any, args: Any, kwargs: Any) -> Any:
        given, name = tensors_in((args, kwargs)), name_of(op)
        if self._call.is_running and self._call.sends_there is None:
            self._note_meeting(name, args, given)
        there, result = self.runs_there(op, given), run(op, args, kwargs)
        if there and op.namespace in _CPU_NAMESPACES:
            self._notes.note("needs-cpu", f"{op.namespace}::{name}", f"it has no kernel for {self.kind}")
        if there and name == "_pack_padded_sequence":  # its batch sizes stay on the CPU
            self.mark_on_device(result[:1])
        elif there and (name == "lift_fresh" or not op.is_view):
            self.mark_on_device(
                one for one in tensors_in(result) if name == "lift_fresh" or all(one is not it for it in given)
            )
        return result
