"""The faults that a watcher has met, each with its module and the user's lines."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from probes import dtypes
from probes.api.faults import Fault, FaultKind, SourceLine
from probes.backends.torch.module_tracker import ModuleTracker, Place
from probes.backends.torch.retry import tensors_in
from probes.runtime import user_code


class _Running(threading.local):
    #: The torch function that Python called, while it runs.
    function = ""


class Notes:
    def __init__(self, model: torch.nn.Module | None = None) -> None:
        self.tracker, self.running = ModuleTracker(model), _Running()
        self._faults: dict[tuple[object, ...], Fault] = {}

    @property
    def faults(self) -> list[Fault]:
        return list(self._faults.values())

    @property
    def count(self) -> int:
        return len(self._faults)

    def _as_typed(self, lines: Sequence[SourceLine]) -> tuple[SourceLine, ...]:
        return user_code.as_typed(lines)

    def _key_of(self, fault: Fault) -> tuple[object, ...]:
        return fault.kind, fault.module, fault.op, fault.backward

    def place(self) -> tuple[str, tuple[SourceLine, ...]]:
        """The module and the user's lines that are running."""
        here = self.tracker.here()
        return here.module, self._as_typed(here.lines)

    def at(self, place: Place, kind: FaultKind, op: str, message: str) -> Fault:
        where = self._as_typed(place.lines)
        return Fault(kind, message, module=place.module, backward=place.backward, op=op, where=where)

    def here(self, kind: FaultKind, op: str, message: str, works_as: str = "", values: Any = ()) -> Fault:
        """The narrowest float among ``values`` gives the dtype and the device."""
        fault = self.at(self.tracker.here(), kind, op, message)
        fault = fault._replace(function=self.running.function, works_as=works_as)
        one = min(tensors_in(values), key=lambda one: (not one.is_floating_point(), one.element_size()), default=None)
        return fault if one is None else fault._replace(dtype=dtypes.canonical(one.dtype), device=one.device.type)

    def keep(self, fault: Fault) -> bool:
        """Whether it is a new one."""
        is_new = (key := self._key_of(fault)) not in self._faults
        self._faults.setdefault(key, fault)
        return is_new

    def note(self, kind: FaultKind, op: str, message: str, works_as: str = "", values: Any = ()) -> None:
        self.keep(self.here(kind, op, message, works_as, values))
