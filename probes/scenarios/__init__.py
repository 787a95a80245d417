"""Probes of several steps. Each is a module here with ``run(cell) -> Outcome``, and one entry."""

from __future__ import annotations

from importlib import import_module
from typing import NamedTuple

from probes.api.outcome import Cell, Outcome
from probes.ops.record import Op, data, weight
from probes.reference.layers import standardize


class Scenario(NamedTuple):
    backend: str
    dtypes: tuple[str, ...]
    #: The variants to try as fallbacks, each with what it does.
    variants: dict[str, str]
    #: The fault does not come from the dtype, so another dtype is no fallback.
    any_dtype: bool = False
    #: The devices that it runs on. Empty means all of the backend's.
    devices: tuple[str, ...] = ()

    core: bool = True

    def run(self, cell: Cell) -> Outcome:
        outcome: Outcome = import_module(f"{__name__}.{cell.op}").run(cell)
        return outcome


#: The model that onnx_export exports.
EXPORTED = Op(
    "onnx_export",
    {"x": data(2, 3, 8), "w": weight(8), "b": weight(8)},
    lambda x, w, b: standardize(x) * w + b + x,
    "F.layer_norm(x, (8,), w, b) + x",
)

SCENARIOS = {
    "autocast_statistics": Scenario(
        "nncf",
        ("float16", "bfloat16"),
        {"restored": "remove the override with `del model.forward`, and calibrate in float32"},
        any_dtype=True,
        devices=("cpu",),
    ),
    "int8_saturation": Scenario(
        "nncf", ("int8",), {"overflow_fix": "quantize with overflow_fix=OverflowFix.ENABLE"}, any_dtype=True, core=False
    ),
    "onnx_export": Scenario("torch", ("float32", "float16"), {"dynamo": "export with dynamo=True"}),
}
