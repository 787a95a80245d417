"""Which cells exist, as plain data, so that choosing among them needs no numpy."""

from __future__ import annotations

from typing import Any

from probes import dtypes
from probes.api.backend import Backend
from probes.backends import BACKENDS
from probes.case import REWRITE
from probes.onnx_graph.expression import op_types
from probes.ops import CORE, ESSENTIAL, FAMILIES
from probes.ops.record import Op
from probes.scenarios import SCENARIOS, Scenario


def _dtypes(op: Op, backend: Backend, route: str) -> list[str]:
    plain = [dtype for dtype in op.dtypes if dtype != "int8" or not backend.only_quantized]
    # From the torch form only ops with weights are quantized, and those have a call for it.
    quantizes = op.quantize and (route != "torch" or op.torch_int8)
    return [
        dtype for dtype in dtypes.ALL if dtype in backend.dtypes and (dtype in plain or (dtype == "int8" and quantizes))
    ]


def _support(op: Op, backend: Backend) -> dict[str, Any] | None:
    routes = [route for route in backend.op_forms if getattr(op, route)]
    if not routes:
        return None
    variants = {REWRITE: f"use {op.rewrite.summary}"} if op.rewrite and getattr(op.rewrite, routes[0]) else {}
    variants.update({route: f"convert from {route}, not through {routes[0].upper()}" for route in routes[1:]})
    found = _dtypes(op, backend, routes[0])
    return {"dtypes": found, "variants": variants} if found else None


def _op_entry(op: Op, family: str) -> dict[str, Any]:
    support = {name: _support(op, backend) for name, backend in BACKENDS.items()}
    return {
        "family": family,
        "backends": {name: found for name, found in support.items() if found},
        "nodes": [f"{domain}.{name}".lstrip(".") for domain, name in op_types(op.onnx or "")],
        "quantized": op.quantize,
    }


def _scenario_entry(scenario: Scenario) -> dict[str, Any]:
    support = {name: getattr(scenario, name) for name in ("dtypes", "variants", "any_dtype", "devices")}
    return {"family": "scenario", "backends": {scenario.backend: support}, "nodes": [], "quantized": False}


def describe() -> dict[str, Any]:
    entries = {op.name: _op_entry(op, family) for family, ops in FAMILIES.items() for op in ops}
    entries.update({name: _scenario_entry(scenario) for name, scenario in SCENARIOS.items()})
    return {
        "ops": entries,
        "core": [*CORE, *(name for name, scenario in SCENARIOS.items() if scenario.core)],
        "essential": ESSENTIAL,
    }
