"""Compile for a device and dtype, and read back the precision in which each layer runs."""

from __future__ import annotations

from functools import lru_cache
from importlib import import_module
from typing import Any

import openvino

from probes import dtypes
from probes.backends.openvino import HINTS, PLUMBING
from probes.outcome import UNAVAILABLE
from probes.stages import Stopped, stage

#: Before 2023.1 the API lives in ``openvino.runtime``.
api: Any = openvino if hasattr(openvino, "Core") else import_module("openvino.runtime")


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
        raise Stopped(UNAVAILABLE, "convert", "this OpenVINO converts from torch only with openvino-dev") from None


def compile_for(model: Any, device: str, dtype: str, tiny: bool = False) -> Any:
    """Ask for the dtype by name: left alone, a device may run float32 in 16 bits."""
    threads = {"INFERENCE_NUM_THREADS": "1"} if tiny and device == "cpu" else {}
    hints = [{"INFERENCE_PRECISION_HINT": hint} for hint in dict.fromkeys((HINTS.get(dtype, "f32"), "f32"))]
    with stage("load"):
        for hint in hints:
            try:
                return core().compile_model(model, device.upper(), {**hint, **threads})
            except RuntimeError as error:
                if "INFERENCE_PRECISION_HINT" not in str(error) and "support BF16" not in str(error):
                    raise
        return core().compile_model(model, device.upper(), threads)  # it takes neither hint


def precisions(compiled: Any, device: str, asked: str) -> set[str]:
    """The dtypes of the layers that compute. Empty if the device does not tell."""
    if device.startswith("npu") and asked in dtypes.FLOATS:  # it shows no layers, and has no other float
        return {"float16"}
    try:
        layers = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    except RuntimeError:
        return set()
    work = [info for info in layers if "runtimePrecision" in info and _text(info["layerType"]) not in PLUMBING]
    return {dtypes.canonical(_text(info["runtimePrecision"])) for info in work} & set(dtypes.ALL)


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
