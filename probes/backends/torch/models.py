"""Whole models in eager torch."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from probes.backends.torch import sources
from probes.backends.torch.ops import sent_to_cpu, to_numpy
from probes.backends.torch.scan import FAILS, Incident, Scan
from probes.models import calls
from probes.stages import Stopped, stage


class Session:
    def __init__(self, source: dict[str, Any], device: str, dtype: str) -> None:
        # An exported program has devices written into its graph, which ``to`` would leave.
        moved = source["kind"] == "program" and device != "cpu"
        self._subject = sources.load({**source, "device": device} if moved else source)
        self._on_cpu: list[str] = []
        self._device, self._dtype = device, dtype
        self.module = self._subject.module
        if (device, dtype) != ("cpu", "float32"):
            with stage("load"):
                self.module = copy.deepcopy(self.module).to(device, getattr(torch, dtype))

    def tensors(self, feeds: dict[str, np.ndarray]) -> tuple[torch.Tensor, ...]:
        return self._subject.tensors(feeds, self._device, self._dtype)

    def run(self, feeds: dict[str, np.ndarray]) -> dict[str, Any]:
        with stage("run"), torch.no_grad(), sent_to_cpu(self._device) as ops:
            results = {name: to_numpy(tensor) for name, tensor in self.module.named(*self.tensors(feeds)).items()}
        self._on_cpu = ops
        return results

    def executed(self) -> dict[str, Any]:
        return {"on_cpu": self._on_cpu}


open_model = Session


def scan(source: dict[str, Any], device: str, dtype: str, inputs: Sequence[str]) -> list[Incident]:
    session = Session(source, device, dtype)
    found: dict[tuple[str, str, str], Incident] = {}
    for path in inputs:
        mode, tensors = Scan(getattr(torch, dtype), device), session.tensors(calls.load(path))
        try:
            with stage("run"), torch.no_grad(), mode.watching(session.module):
                session.module.named(*tensors)
        except Stopped as stop:
            if stop.spoils_process:
                raise
            if not any(incident.kind == FAILS and not incident.works_as for incident in mode.incidents.values()):
                mode.note(FAILS, "forward", stop.message)
        found = {**mode.incidents, **found}
    return list(found.values())


class _Functions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(re.sub("^(fft|linalg|special)_", "", getattr(function, "__name__", "").strip("_")))
        return function(*args, **(kwargs or {}))


def functions(source: dict[str, Any], call: str) -> list[str]:
    """The names of the torch functions that a call uses, as far as it gets."""
    session, mode = Session(source, "cpu", "float32"), _Functions()
    tensors = session.tensors(calls.load(call))
    with suppress(Exception), torch.no_grad(), mode:
        session.module.named(*tensors)
    return sorted(mode.names | ({"matmul"} if "linear" in mode.names else set()))
