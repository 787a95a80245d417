"""Run a model once under the watcher, and note every op that fails or overflows, with the module that it is in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from probes import dtypes
from probes.api.errors import message_of
from probes.api.faults import Fault
from probes.backends.torch.modes import Functions, Ops
from probes.backends.torch.notes import Notes
from probes.backends.torch.op_recorder import OpRecorder
from probes.backends.torch.rescue import Rescuer
from probes.backends.torch.retry import name_of, tensors_in
from probes.backends.torch.watcher import Watcher, computes_values

#: They may span two devices.
_CROSSING = ("copy", "index", "pack_padded", "_has_compatible")


class Scan(Watcher):
    def __init__(self, model: torch.nn.Module, dtype: torch.dtype, device: str, device_there: str = "") -> None:
        """With ``device_there``, the ops are also recorded for a machine that would run the model on that."""
        notes = Notes(model)
        super().__init__(notes, Rescuer(notes, dtype, device), strict=True)
        self._dtype = dtypes.canonical(dtype)
        self.recorder = OpRecorder(notes, device_there) if device_there else None
        #: The model's own inputs, if they are to be compared with the weights that they meet.
        self.inputs: list[torch.Tensor] = []

    @property
    def faults(self) -> list[Fault]:
        return [fault._replace(dtype=self._dtype) for fault in self.notes.faults]

    def note_failure(self, error: BaseException, op: str = "forward") -> None:
        """For an error that ended the pass. One that the model catches itself is no fault."""
        last_failure = self.rescuer.last_failure
        if last_failure and str(last_failure[0]) in str(error):
            self.notes.keep(last_failure[1])
        else:
            place = self.notes.tracker.of_error(error)
            self.notes.keep(self.notes.at(place, "run-failure", op, message_of(error)))

    @contextmanager
    def watching(self) -> Iterator[None]:
        recorder = self.recorder
        op, call = (
            (recorder.around_ops(self.op), recorder.around_calls(self.call)) if recorder else (self.op, self.call)
        )
        with Ops(op), Functions(call):
            yield

    def _note_promotion(self, op: Any, inputs: list[torch.Tensor]) -> None:
        weights = [one for one in inputs if isinstance(one, torch.nn.Parameter) and one.is_floating_point()]
        given = [one for one in self.inputs if one.is_floating_point() and any(one is other for other in inputs)]
        if weights and given and given[0].ndim and given[0].dtype != weights[0].dtype:
            one, other = dtypes.canonical(given[0].dtype), dtypes.canonical(weights[0].dtype)
            fault = self.notes.here("dtype-promoted", name_of(op), f"it gets a {one} input and a {other} weight")
            if not any(met.kind == "dtype-mismatch" and met.place == fault.place for met in self.notes.faults):
                self.notes.keep(fault)

    def op(self, op: Any, args: Any, kwargs: Any) -> Any:
        name, inputs = name_of(op), tensors_in((args, kwargs))
        if len({tensor.is_meta for tensor in inputs if tensor.ndim}) > 1 and not any(map(name.__contains__, _CROSSING)):
            # Many ops take that from meta, and none from a real device.
            message = "it gets tensors on meta and off it"
            return self.rescuer.unified(op, args, kwargs, self.rescuer.run, "device-mismatch", message)
        result = super().op(op, args, kwargs)
        if computes_values(op):
            self._note_promotion(op, inputs)
        return result
