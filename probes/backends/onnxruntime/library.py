"""ONNX Runtime in a worker: its providers, single nodes, and where it really runs the nodes of a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import onnxruntime as ort

from probes.api.backend import Device, Library, PreparedOp, Runner, path_of
from probes.api.errors import BackendError, plain, stage
from probes.api.models import RunnerConfig, Target
from probes.api.trials import KernelTime, Placement
from probes.backends.onnxruntime import BACKEND, CPU, CUDA, NOT_A_DEVICE, device_of, sessions
from probes.backends.onnxruntime.ops import OpSession
from probes.backends.onnxruntime.runner import Runner as SessionRunner
from probes.case import Case
from probes.dtypes import HALVES
from probes.onnx_graph import expression
from probes.ops import OPS
from probes.runtime import npz
from probes.runtime.capture import printed
from probes.runtime.timer import PROFILED_RUNS

_PLUMBING = ("Cast", "MemcpyFromHost", "MemcpyToHost")
_CONVERSIONS = (*_PLUMBING, "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
#: Parts of the names of the ops that multiply matrices.
_PRODUCTS = ("MatMul", "Gemm", "Conv", "Attention", "Einsum", "LSTM", "GRU")


def _kernel_time(kernel: sessions.Kernel, milliseconds: float) -> KernelTime:
    is_product = any(part in kernel.op_type for part in _PRODUCTS)
    # Prepacked weights are not listed, so a kernel that rounds its float input by itself shows only floats.
    rounds_by_itself = kernel.op_type.startswith(("DynamicQuantize", "MatMulNBits"))
    is_int8 = rounds_by_itself or not kernel.types.isdisjoint(("int8", "uint8"))
    return KernelTime(
        kernel.op_type,
        "product" if is_product else "conversion" if kernel.op_type in _CONVERSIONS else "other",
        "int8" if is_int8 else next((half for half in HALVES if half in kernel.types), "float32"),
        milliseconds,
        kernel.op_type if kernel.provider == CPU else kernel.provider,
    )


def placement_of(kernels: Sequence[sessions.Kernel], device: str, dtype: str) -> Placement:
    """Shape arithmetic runs on the CPU by design, so only kernels on floats count."""
    on_floats = [kernel for kernel in kernels if any("float" in name or name == "double" for name in kernel.types)]
    work = [kernel for kernel in on_floats if kernel.op_type not in _PLUMBING]
    on_cpu = list(dict.fromkeys(kernel.node for kernel in work if kernel.provider == CPU and device != "cpu"))
    if on_cpu and all(kernel.provider == CPU for kernel in work):
        return Placement("cpu", on_cpu)
    if work and device == "tensorrt" and all(kernel.provider in (CPU, CUDA) for kernel in work):
        return Placement("cuda", on_cpu)
    widened = dtype in HALVES and 2 * sum(dtype not in kernel.types for kernel in work) > len(work)
    return Placement("float32" if widened else None, on_cpu)


class OnnxRuntimeLibrary(Library):
    def discover(self) -> list[Device]:
        listed = [provider for provider in ort.get_available_providers() if provider != NOT_A_DEVICE]
        return [Device(device_of(provider), provider) for provider in sorted(listed, key=lambda name: name != CPU)]

    def examine(self, device: Device) -> Device:
        """Being listed proves nothing. New CUDA providers load without cuDNN, until a convolution needs it."""
        case = Case(OPS["conv2d" if device.name == "cuda" else "add"], "float32")
        try:
            with printed() as log, stage("run"):  # the reason is only ever printed
                sessions.open_session(expression.build(case), device.name, ort.SessionOptions()).run(None, case.feeds)
        except BackendError as error:
            raise BackendError(error.status, error.stage, plain(f"{error.message}\n{log.getvalue()}")) from error
        return device

    def prepare(self, case: Case, device: str, timed: bool = False) -> PreparedOp:
        return OpSession(case, device, timed)

    def placement(self, runner: Runner, config: RunnerConfig, target: Target, calls: Sequence[str]) -> Placement | None:
        """In a session of its own, since the profiler would slow the one that is timed."""
        if target.device == "cpu" and target.dtype not in HALVES:
            return None
        settings = {**config.settings, "usual_sizes": {}}  # or calls of other sizes would go to another session
        profiled = SessionRunner(path_of(config.model), settings, config.outputs, sessions.options(profile=True))
        for call in calls:
            profiled(npz.load(call))
        return placement_of(sessions.kernels_run(profiled.session), target.device, target.dtype)

    def profile(self, config: RunnerConfig, call: str) -> list[KernelTime]:
        profiled = SessionRunner(path_of(config.model), config.settings, config.outputs, sessions.options(profile=True))
        feeds = npz.load(call)
        for _ in range(1 + PROFILED_RUNS):
            profiled(feeds)
        kernels = sessions.kernels_run(profiled.session)
        by_node: dict[str, list[sessions.Kernel]] = {}
        for kernel in kernels[len(kernels) // (1 + PROFILED_RUNS) :]:
            by_node.setdefault(kernel.node, []).append(kernel)
        return [
            _kernel_time(runs[0], sum(one.milliseconds for one in runs) / PROFILED_RUNS) for runs in by_node.values()
        ]

    def try_custom_ops(self) -> None:
        sessions.with_custom_ops(sessions.options())

    def open_node(self, model: bytes, device: str) -> Callable[[dict[str, Any]], list[Any]]:
        session = sessions.open_session(model, device, sessions.with_custom_ops(sessions.options(tiny=True)))
        return stage("run")(lambda feeds: list(session.run(None, feeds)))


LIBRARY = OnnxRuntimeLibrary(BACKEND)
