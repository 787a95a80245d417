"""torch in a worker: its devices, its ops, and modules in eager mode."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from probes.api.backend import Device, Library, PreparedOp, Runner
from probes.api.errors import stage
from probes.api.models import MODULE, RunnerConfig, Target
from probes.api.trials import Placement
from probes.backends.torch import BACKEND
from probes.backends.torch.ops import EagerOp, sent_to_cpu
from probes.case import Case
from probes.runtime import npz


class TorchLibrary(Library):
    def build_flags(self) -> dict[str, str | None]:
        return {"cuda": torch.version.cuda, "hip": getattr(torch.version, "hip", None)}

    def discover(self) -> list[Device]:
        found = [Device("cpu")]
        if torch.cuda.is_available():
            found.append(Device("cuda", torch.cuda.get_device_name(0)))
        if hasattr(torch.backends, "mps") and torch.backends.mps.is_available():
            found.append(Device("mps", "Apple GPU"))
        if hasattr(torch, "xpu") and torch.xpu.is_available():
            found.append(Device("xpu", torch.xpu.get_device_name(0)))
        return found

    def examine(self, device: Device) -> Device:
        with stage("run"):
            (torch.ones(2, device=device.name) + 1).cpu()
        return device

    def prepare(self, case: Case, device: str, timed: bool = False) -> PreparedOp:
        if timed:
            torch.set_num_threads(1)
        return EagerOp(case, device)

    def open(self, config: RunnerConfig) -> Runner:
        if config.model.format != MODULE:
            return super().open(config)
        from probes.backends.torch import loaders, runner  # they need torch 2, which the cells do not

        device, dtype = config.settings["device"], config.settings["dtype"]
        return runner.Runner(loaders.load(config.model, device).moved(device, dtype).named, config.settings, ())

    def placement(self, runner: Runner, config: RunnerConfig, target: Target, calls: Sequence[str]) -> Placement | None:
        if target.device == "cpu" or not calls:
            return None
        with sent_to_cpu(target.device) as ops:
            runner(npz.load(calls[0]))
        return Placement(on_cpu=ops)


LIBRARY = TorchLibrary(BACKEND)
