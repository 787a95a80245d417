"""Which cells exist, as plain data, so that choosing among them needs no numpy."""

from __future__ import annotations

import re
from typing import Any

from probes import dtypes
from probes.api.backend import Backend
from probes.backends import BACKENDS
from probes.case import REWRITE, Case
from probes.onnx_graph.expression import op_types
from probes.ops import CORE, ESSENTIAL, FAMILIES, OPS
from probes.ops.low_precision import record_in
from probes.ops.record import Op
from probes.scenarios import SCENARIOS, Scenario


def _dtypes(op: Op, backend: Backend, route: str) -> list[str]:
    plain = [dtype for dtype in op.dtypes if dtype != "int8" or not backend.only_quantized]
    # From the torch form only ops with weights are quantized, and those have a call for it.
    quantizes = op.quantize and (route != "torch" or op.torch_int8)
    usual = [dtype for dtype in dtypes.ALL if dtype in plain or (dtype == "int8" and quantizes)]
    low = [dtype for dtype in dtypes.LOW_PRECISION if getattr(record_in(op, dtype), route, None)]
    return [dtype for dtype in (*usual, *low) if dtype in backend.dtypes]


def torch_name(expression: str) -> str:
    """The function that does the work, without its module."""
    calls = re.findall(r"\.(\w+)\(", expression)
    own = [
        name
        for name in calls
        if name not in ("view_as_real", "complex", "contiguous", "resolve_conj", "abs", "transpose", "tril")
    ]
    return (own or calls)[0] if len(own or calls) == 1 else ""


def _support(op: Op, backend: Backend) -> dict[str, Any] | None:
    routes = [route for route in backend.op_forms if getattr(op, route)]
    if not routes:
        return None
    variants = {REWRITE: f"use {op.rewrite.summary}"} if op.rewrite and getattr(op.rewrite, routes[0]) else {}
    variants.update({route: f"convert from {route}, not through {routes[0].upper()}" for route in routes[1:]})
    found = _dtypes(op, backend, routes[0])
    return {"dtypes": found, "variants": variants} if found else None


def op_entry(op: Op, family: str) -> dict[str, Any]:
    support = {name: _support(op, backend) for name, backend in BACKENDS.items()}
    return {
        "family": family,
        "backends": {name: found for name, found in support.items() if found},
        "nodes": [f"{domain}.{name}".lstrip(".") for domain, name in op_types(op.onnx or "")],
        "quantized": op.quantize,
        "needs_gpu": op.needs_gpu,
        "torch_name": torch_name(op.torch or ""),
    }


def _scenario_entry(scenario: Scenario) -> dict[str, Any]:
    support = {name: getattr(scenario, name) for name in ("dtypes", "variants", "any_dtype", "devices")}
    return {"family": "scenario", "backends": {scenario.backend: support}, "nodes": [], "quantized": False}


def differentiable() -> dict[str, Any]:
    """Apart from ``describe``, since every reference must run for it."""
    return {"ops": [name for name, op in OPS.items() if "float32" in op.dtypes and Case(op, "float32").differentiated]}


def describe() -> dict[str, Any]:
    entries = {op.name: op_entry(op, family) for family, ops in FAMILIES.items() for op in ops}
    entries.update({name: _scenario_entry(scenario) for name, scenario in SCENARIOS.items()})
    return {
        "ops": entries,
        "core": [*CORE, *(name for name, scenario in SCENARIOS.items() if scenario.core)],
        "essential": ESSENTIAL,
    }
