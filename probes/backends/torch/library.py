"""torch in a worker: its devices, its ops, and modules in eager mode."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Sequence
from functools import lru_cache

import torch

from probes.api.backend import Device, Library, PreparedOp, Runner
from probes.api.errors import BackendError, stage
from probes.api.models import MODULE, HubModel, RunnerConfig, Target
from probes.api.outcome import Status
from probes.api.trials import KernelTime, Placement
from probes.backends.torch import BACKEND, CUDA_STARTUP
from probes.backends.torch.ops import EagerOp, sent_to_cpu
from probes.backends.torch.training_ops import TrainedOp
from probes.case import Case
from probes.modes import TRAINING
from probes.runtime import npz
from probes.runtime.timer import PROFILED_RUNS

#: The ends of the names of the ops that multiply matrices.
_PRODUCTS = ("mm", "linear", "convolution", "_forward", "attention", "attention_for_cpu", "rnn_layer")


@lru_cache(maxsize=None)
def _why_cuda_did_not_start() -> str:
    """torch warns once in a process."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return ""
    said = (str(warning.message).partition(" (Triggered internally")[0] for warning in caught)
    return next((text for text in said if CUDA_STARTUP in text), "")


class TorchLibrary(Library):
    def build_flags(self) -> dict[str, str | None]:
        return {"cuda": torch.version.cuda, "hip": getattr(torch.version, "hip", None)}

    def discover(self) -> list[Device]:
        found = [Device("cpu")]
        if _why_cuda_did_not_start() or torch.cuda.is_available():
            found.append(Device("cuda"))
        if hasattr(torch.backends, "mps") and torch.backends.mps.is_available():
            found.append(Device("mps", "Apple GPU"))
        if hasattr(torch, "xpu") and torch.xpu.is_available():
            found.append(Device("xpu", torch.xpu.get_device_name(0)))
        return found

    def examine(self, device: Device) -> Device:
        if device.name == "cuda" and (reason := _why_cuda_did_not_start()):
            raise BackendError(Status.UNAVAILABLE, "load", reason, transient=True)  # a service may yet start
        with stage("run"):
            (torch.ones(2, device=device.name) + 1).cpu()
            return device._replace(description=torch.cuda.get_device_name(0)) if device.name == "cuda" else device

    def release_devices(self) -> None:
        """torch keeps the memory of freed tensors, and another worker would find the GPU full."""
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def prepare(self, case: Case, device: str, timed: bool = False) -> PreparedOp:
        if timed:
            torch.set_num_threads(1)
        return TrainedOp(case, device) if case.mode in TRAINING else EagerOp(case, device)

    def open(self, config: RunnerConfig) -> Runner:
        if config.model.format != MODULE:
            return super().open(config)
        from probes.backends.torch import loaders, runner  # they need torch 2, which the cells do not

        if isinstance(config.model, HubModel) and "results" in config.settings:
            from probes.backends.torch.pipelines import PipelineRunner

            return PipelineRunner(config.model, config.settings)
        if config.generation:
            from probes.backends.torch.generation import OriginalRunner

            return OriginalRunner(loaders.load(config.model), config.settings, config.generation)
        device, dtype = config.settings["device"], config.settings["dtype"]
        return runner.Runner(loaders.load(config.model, device).moved(device, dtype).named, config.settings, ())

    def placement(self, runner: Runner, config: RunnerConfig, target: Target, calls: Sequence[str]) -> Placement | None:
        if target.device == "cpu" or not calls:
            return None
        with sent_to_cpu(target.device) as ops:
            runner(npz.load(calls[0]))
        return Placement(on_cpu=ops)

    def profile(self, config: RunnerConfig, call: str) -> list[KernelTime]:
        if config.settings["device"] != "cpu":  # the CPU's clock would only show the launches
            return []
        runner, feeds = self.open(config), npz.load(call)
        runner(feeds)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            for _ in range(PROFILED_RUNS):
                runner(feeds)
        return [
            KernelTime(
                event.key,
                "product" if event.key.endswith(_PRODUCTS) else "conversion" if "copy" in event.key else "other",
                config.settings["dtype"],
                event.self_cpu_time_total / 1000 / PROFILED_RUNS,
                event.key,
            )
            for event in profiler.key_averages()
            if event.key.startswith("aten::")
        ]


LIBRARY = TorchLibrary(BACKEND)
