"""The watcher for a whole program: it reports as it goes, and no fault of its own may end the program."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch

from probes.api.faults import Fault, SourceLine
from probes.backends.torch.float32_reference import has_values
from probes.backends.torch.notes import Notes
from probes.backends.torch.retry import HALVES, name_of, tensors_in
from probes.backends.torch.watcher import Watcher
from probes.runtime import user_code
from probes.watch import events
from probes.watch.program import Program
from probes.watch.torch.rescue import ProgramRescuer
from probes.watch.torch.speed import SlowProducts

#: With these, values leave torch or a choice is made by them.
_READS = {
    *("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__format__", "__repr__"),
    *("argmax", "argmin", "argsort", "topk", "multinomial"),
}
_CHECKS = ("isnan", "isinf", "isfinite")
_COMPARISONS = ("gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__")


def _expects_nan() -> bool:
    """The program's code that is running uses ``nanmean``, ``nan_to_num`` or their kin."""
    frames = (frame for frame, _ in user_code.stack_from(sys._getframe()) if user_code.is_own(frame))
    return any(name.startswith("nan") and name != "nan" for frame in frames for name in frame.f_code.co_names)


def _is_harmful_read(name: str, tensor: torch.Tensor) -> bool:
    """A test for NaN is how a program deals with it, unless it tests a loss."""
    if name in _CHECKS:
        return tensor.requires_grad and tensor.numel() == 1
    if name in _COMPARISONS or (name in ("numpy", "__array__", "tolist") and _expects_nan()):
        return has_values(tensor) and bool(tensor.isnan().all())
    return name in _READS


class ProgramNotes(Notes):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program

    def _as_typed(self, lines: Sequence[SourceLine]) -> tuple[SourceLine, ...]:
        return self._program.user_lines(lines)

    def _key_of(self, fault: Fault) -> tuple[object, ...]:
        return (*super()._key_of(fault), fault.where[:1])

    def keep(self, fault: Fault) -> bool:
        if is_new := super().keep(fault):
            self._program.emit(events.FaultFound(fault))
        return is_new


class ThreadState(threading.local):
    #: An optimizer is stepping, and its result is judged as a whole.
    in_step = False
    #: That of an autocast for CUDA that the program is under, and that torch has switched off for lack of a GPU.
    cuda_autocast_dtype = ""


class ProgramWatcher(Watcher):
    rescuer: ProgramRescuer

    def __init__(self, program: Program) -> None:
        notes = ProgramNotes(program)
        super().__init__(notes, ProgramRescuer(notes), strict=False)
        self._program, self._products, self.thread = program, SlowProducts(notes), ThreadState()
        self._has_failed = False
        self._narrow_calls: set[tuple[str, torch.dtype]] = set()
        self._tried_backward = 0

    def note_own_failure(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._program.note_unexamined("Some values were not checked", error)

    def judge_at_end(self) -> None:
        """An error that ends the program may be its own alarm for a NaN."""
        self.non_finite.judge_unread()
        if isinstance(getattr(sys, "last_value", None), Exception):
            self.non_finite.judge_all_nan()

    def _autocast_device(self) -> str:
        return "cuda" if self.thread.cuda_autocast_dtype else super()._autocast_device()

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.non_finite.has_marks and (name := name_of(function)) in (*_READS, *_CHECKS, *_COMPARISONS):
            try:
                with self._program.paused():
                    given = tensors_in(args[:1])
                    self.non_finite.judge_read([one for one in given if _is_harmful_read(name, one)])
                    self.non_finite.note_read(given if name in _READS and _expects_nan() else ())
            except Exception as error:
                self.note_own_failure(error)
        return super().call(function, args, kwargs)

    def _looked_at(self, op: Any, args: Any, kwargs: Any, result: Any, before: dict[int, torch.Tensor]) -> Any:
        try:
            self._products.after(op, args, kwargs, result)
            return super()._looked_at(op, args, kwargs, result, before)
        except Exception as error:
            self.note_own_failure(error)
            return result

    def op(self, op: Any, args: Any, kwargs: Any) -> Any:
        return self.rescuer.run(op, args, kwargs) if self.thread.in_step else super().op(op, args, kwargs)

    def call_to_fix(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Under ``--fix``, where no values are looked at."""
        result = self._run(function, args, kwargs)
        if type(result) is torch.Tensor and (result.dtype in HALVES or result.is_mps) and result.requires_grad:
            self._narrow_calls.add((name_of(function), result.dtype))
        return result

    def backward_may_lack_kernels(self) -> bool:
        """Under ``--fix``: unless it has run before for all that the forward passes use, and lacked none."""
        tried, self._tried_backward = self._tried_backward, len(self._narrow_calls)
        return self._tried_backward > tried or self.rescuer.has_rescued_an_op
