"""Compile for a device and dtype, and read back the precision in which each layer runs."""

from __future__ import annotations

from functools import lru_cache
from importlib import import_module
from typing import Any, Literal

from probes import dtypes
from probes.api.errors import BackendError, stage
from probes.api.outcome import Status
from probes.api.trials import KernelTime
from probes.backends.openvino import FUSED, PLUMBING, PRODUCTS, precision_hint
from probes.backends.openvino.runner import api, compile_model


@lru_cache(maxsize=None)
def core() -> Any:
    return api.Core()


def read(model: bytes) -> Any:
    with stage("convert"):
        return core().read_model(model, b"")


def torch_converter() -> Any:
    if hasattr(api, "convert_model"):
        return api.convert_model
    try:
        return import_module("openvino.tools.mo").convert_model
    except ImportError:
        raise BackendError(
            Status.UNAVAILABLE, "convert", "this OpenVINO converts from torch only with openvino-dev"
        ) from None


def compile_for(model: Any, device: str, dtype: str) -> Any:
    """A model of one op, for which one thread is quickest."""
    threads = {"INFERENCE_NUM_THREADS": "1"} if device == "cpu" else {}
    with stage("load"):
        return compile_model(core(), model, device.upper(), {**precision_hint(device, dtype), **threads})


def precisions(compiled: Any, device: str, asked: str) -> set[str]:
    """The dtypes of the layers that compute. Empty if the device does not tell."""
    if device.startswith("npu") and asked in dtypes.FLOATS:  # it shows no layers, and has no other float
        return {"float16"}
    try:
        layers = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    except RuntimeError:
        return set()
    told = [(_text(one["layerType"]), _text(one["runtimePrecision"])) for one in layers if "runtimePrecision" in one]
    work = [(kind, dtypes.canonical(precision)) for kind, precision in told if kind not in PLUMBING]
    if device == "cpu" and asked in dtypes.HALVES:
        if (own := own_precision(compiled)) != asked:  # a model's layers follow that, though a cell's casts may not
            return {own}
        products = {dtype for kind, dtype in work if kind in PRODUCTS}
        apart = {dtype for kind, dtype in work if kind != FUSED}
        return (products or apart) & set(dtypes.FLOATS) or {own}
    return {dtype for _, dtype in work} & set(dtypes.ALL)


def keeps_4_bits(compiled: Any) -> bool:
    """Its weights were not unpacked as it was compiled."""
    outputs = (port for node in compiled.get_runtime_model().get_ops() for port in node.outputs())
    return any(port.get_element_type().bitwidth == 4 for port in outputs)


def _role(layer_type: str, op_names: str) -> Literal["product", "conversion", "other"]:
    """Attention may be one fused layer, which only the names of the ops in it give away."""
    if layer_type in PRODUCTS or "Attention" in layer_type or (layer_type == FUSED and "MatMul" in op_names):
        return "product"
    return "conversion" if layer_type in ("Reorder", "Convert", "FakeQuantize") else "other"


def kernel_times(compiled: Any, request: Any) -> list[KernelTime]:
    """Of a request that ran with ``PERF_COUNT``."""
    layers = {op.get_friendly_name(): op.get_rt_info() for op in compiled.get_runtime_model().get_ops()}
    found = []
    for step in request.profiling_info:
        if (milliseconds := 1000 * step.real_time.total_seconds()) and step.node_name in layers:
            fields = ("layerType", "runtimePrecision", "originalLayersNames")
            layer_type, precision, op_names = (_text(layers[step.node_name][field]) for field in fields)
            dtype = dtypes.canonical(precision).replace("uint8", "int8")
            found.append(KernelTime(layer_type, _role(layer_type, op_names), dtype, milliseconds, step.exec_type))
    return found


def own_precision(compiled: Any) -> str:
    """The one that the device took for the whole model, which may not be the one that it was asked for."""
    return dtypes.canonical(compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name())


def _text(value: Any) -> str:
    return str(value.value if hasattr(value, "value") else value)


def substitute(asked: str, used: set[str]) -> str | None:
    """The dtype that stood in for the one asked for, if any did."""
    floats = [dtype for dtype in reversed(dtypes.FLOATS) if dtype in used and dtype != asked]
    if asked in dtypes.FLOATS:
        return next(iter(floats), None)
    own = {asked, "uint8"} if asked == "bool" else {asked}  # it stores bool as uint8
    others = floats or sorted(used - own)
    return None if own & used or not others else others[0]
