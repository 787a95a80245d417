"""OpenVINO in a worker: its devices, single nodes, and the precision in which it really runs a model."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import filterfalse
from typing import Any, Callable

from probes import dtypes
from probes.api.backend import Device, Library, PreparedOp, Runner, path_of
from probes.api.errors import stage
from probes.api.models import RunnerConfig, Target
from probes.api.trials import KernelTime, Placement
from probes.backends.openvino import BACKEND, runtime
from probes.backends.openvino.ops import CompiledOp, from_torch
from probes.backends.openvino.runner import Runner as CompiledRunner
from probes.backends.openvino.runner import in_order, input_names, to_array
from probes.case import Case
from probes.onnx_graph.expression import build
from probes.ops import OPS
from probes.runtime import npz
from probes.runtime.timer import PROFILED_RUNS


def _default_dtype(listed: str) -> str:
    try:
        hint = runtime.core().get_property(listed, "INFERENCE_PRECISION_HINT")
    except RuntimeError:
        return ""
    dtype = dtypes.canonical(hint.get_type_name() if hasattr(hint, "get_type_name") else hint)
    return dtype if dtype in dtypes.HALVES else ""


def _is_another_makers_gpu(listed: str) -> bool:
    """It lists every card that has OpenCL, and has kernels for Intel's."""
    try:
        return listed.startswith("GPU") and "Intel" not in str(runtime.core().get_property(listed, "FULL_DEVICE_NAME"))
    except RuntimeError:  # examining it will say why
        return False


class OpenVinoLibrary(Library):
    def discover(self) -> list[Device]:
        """GPU is OpenVINO's own alias for GPU.0."""
        usable = filterfalse(_is_another_makers_gpu, runtime.core().available_devices)
        return [Device(listed.lower().replace(".0", "")) for listed in usable]

    def examine(self, device: Device) -> Device:
        name = device.name
        runtime.compile_for(runtime.read(build(Case(OPS["add"], "float32"))), name, "float32")
        with stage("load"):
            description = str(runtime.core().get_property(name.upper(), "FULL_DEVICE_NAME")).strip()
        return Device(name, description, default_dtype=_default_dtype(name.upper()))

    def prepare(self, case: Case, device: str, timed: bool = False) -> PreparedOp:
        through_onnx = case.onnx and case.variant != "torch"
        return CompiledOp(runtime.read(build(case)) if through_onnx else from_torch(case), case, device)

    def placement(self, runner: Runner, config: RunnerConfig, target: Target, calls: Sequence[str]) -> Placement | None:
        assert isinstance(runner, CompiledRunner)
        asked = target.kernel_dtype
        used = runtime.precisions(runner.compiled, target.device, asked)
        if used & ({"int8", "uint8"} if asked == "int8" else {asked}):
            return None
        return Placement(runtime.substitute(asked, used & set(dtypes.FLOATS)))

    def profile(self, config: RunnerConfig, call: str) -> list[KernelTime]:
        settings = {**config.settings, "config": {**config.settings["config"], "PERF_COUNT": "YES"}}
        compiled = CompiledRunner(path_of(config.model), settings, config.outputs).compiled
        request, arrays = compiled.create_infer_request(), in_order(input_names(compiled), npz.load(call))
        for _ in range(2 * PROFILED_RUNS):  # it gives the mean of all its runs, the cold one too
            request.infer(arrays)
        return runtime.kernel_times(compiled, request)

    def open_node(self, model: bytes, device: str) -> Callable[[dict[str, Any]], list[Any]]:
        compiled = runtime.compile_for(runtime.read(model), device, "float32")
        with stage("load"):
            request = compiled.create_infer_request()

        @stage("run")
        def run(feeds: dict[str, Any]) -> list[Any]:
            request.infer([feeds[min(port.get_names() & set(feeds))] for port in compiled.inputs])
            return [to_array(tensor) for tensor in request.output_tensors]

        return run

    def read_node(self, model: bytes) -> None:
        runtime.read(model)


LIBRARY = OpenVinoLibrary(BACKEND)
