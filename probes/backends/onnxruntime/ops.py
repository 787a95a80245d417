"""Run an op as a small ONNX model, at the default optimization level."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from probes.api.backend import Execution
from probes.api.errors import BackendError, stage
from probes.backends.onnxruntime import CPU, CUDA, INT4_KERNELS, narrow_types, sessions
from probes.case import Case
from probes.dtypes import HALVES, LOW_PRECISION
from probes.onnx_graph.expression import BFLOAT16_OPSET, build
from probes.runtime.gpus import AMPERE, capabilities

_PLUMBING = ("Cast", "MemcpyFromHost", "MemcpyToHost", "QuantizeLinear", "DequantizeLinear")


@lru_cache(maxsize=None)
def _has_tfloat32() -> bool:
    """A card that nvidia-smi does not describe may have it."""
    return max(capabilities(), default=AMPERE) >= AMPERE


def execution_of(kernels: list[sessions.Kernel], dtype: str, device: str) -> Execution:
    """Judge a profile. A kernel that touches float32 and never the narrower dtype emulates it."""
    work = [kernel for kernel in kernels if kernel.op_type not in _PLUMBING]
    narrow = narrow_types(dtype)
    # A compiling provider runs the whole graph as one kernel, whose ends say nothing of its inside.
    visible = [kernel for kernel in work if kernel.provider in (CPU, CUDA)]
    widened = any("float" in kernel.types and not kernel.types & narrow for kernel in visible)
    widened = widened and not (dtype == "int4" and any(kernel.op_type in INT4_KERNELS for kernel in work))
    return Execution(
        dtype="float32" if widened and dtype in (*HALVES, "int8", *LOW_PRECISION) else None,
        on_cpu=device != "cpu" and any(kernel.provider == CPU for kernel in work or kernels),
        on_cuda=device == "tensorrt" and any(kernel.provider == CUDA for kernel in work),
        tfloat32=device in ("cuda", "tensorrt") and _has_tfloat32(),
    )


class OpSession:
    def __init__(self, case: Case, device: str, timed: bool) -> None:
        self._case = case
        self._device = device
        # The CPU provider widens only these; any other dtype has its kernel or is refused.
        self._profiled = not timed and (device != "cpu" or case.quantized or case.asked in (*HALVES, *LOW_PRECISION))
        self._session = self._open(sessions.options(self._profiled, tiny=True))

    def _open(self, settings: Any) -> Any:
        try:
            return sessions.open_session(build(self._case), self._device, settings)
        except BackendError as first:
            if self._case.dtype != "bfloat16" or "Type Error" not in first.message:
                raise
            try:
                return sessions.open_session(build(self._case, BFLOAT16_OPSET), self._device, settings)
            except BackendError as second:
                raise (second if "NOT_IMPLEMENTED" in second.message else first) from None

    def run(self) -> list[np.ndarray]:
        with stage("run"):
            return list(self._session.run(None, self._case.feeds))

    def executed(self) -> Execution:
        if not self._profiled:
            return Execution()
        return execution_of(sessions.kernels_run(self._session), self._case.asked, self._device)
