"""The sweeps that the host asks for."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from probes.backends import BACKENDS, loading
from probes.models import calls
from probes.onnx_graph import wire
from probes.outcome import CRASHED
from probes.stages import Stopped
from probes.sweep import standins
from probes.sweep.engine import Engine, Operand
from probes.sweep.plan import Plan, Step
from probes.sweep.ranges import Ranges
from probes.sweep.runner import Failure, Sweep

#: The runtime whose values stand in for those of another, and which ranges and references come from.
STEADY = ("onnxruntime", "cpu")
_NAME_BYTES = 1024


def _read(path: str) -> Plan:
    with open(path, "rb") as file:
        plan: Plan = pickle.load(file)  # the host wrote it a moment ago
    return plan


def _steady(plan: Plan) -> Engine | None:
    with suppress(Stopped):
        loading.load(STEADY[0])
        return Engine(*STEADY, plan.opsets)
    return None


def _in_half(halvable: set[str]) -> Any:
    def adapt(step: Step, operands: list[Operand]) -> list[Operand]:
        def halved(position: int, operand: Operand) -> Operand:
            if step.name not in halvable or position not in step.main_inputs or operand.type != "float32":
                return operand
            return Operand(
                None if operand.value is None else operand.value.astype(np.float16), "float16", operand.weight
            )

        return [halved(*item) for item in enumerate(operands)]

    return adapt


def culprits(
    plan: str,
    backend: str,
    device: str,
    inputs: Sequence[str],
    progress: str,
    crashed: dict[str, str],
    halvable: Sequence[str] = (),
    output: str = "",
) -> dict[str, Any]:
    """Run every node on the target for each call. ``halvable`` nodes get their float32 as float16.

    The node that is being run is kept in the file ``progress``. If it ends the process, the host
    asks again with it in ``crashed``.
    """
    loaded = _read(plan)
    sweep = Sweep(
        loaded, Engine(backend, device, loaded.opsets), None if (backend, device) == STEADY else _steady(loaded)
    )
    sweep.failures.update({name: Failure("run", message, status=CRASHED) for name, message in crashed.items()})
    sweep.adapt = _in_half(set(halvable))
    first_call: dict[str, int] = {}
    shapes: dict[str, list[int]] = {}
    sweep.observe = lambda step, _, results: shapes.update(
        {
            name: list(value.shape)
            for name, value in zip(step.outputs, results)
            if isinstance(value, np.ndarray) and name not in shapes
        }
    )
    with open(progress, "wb", buffering=0) as file:
        sweep.announce = lambda name: (file.seek(0), file.write(name.encode().ljust(_NAME_BYTES, b"\0")))  # type: ignore[assignment]
        for number, path in enumerate(inputs or [""]):
            results = sweep.run(calls.load(path) if path else {})
            first_call.update({name: number for name in sweep.failures if name not in first_call})
            if output:
                calls.save(f"{output}.{number}.npz", results)
    return {
        "failures": {name: [*failure, first_call[name]] for name, failure in sweep.failures.items()},
        "shapes": shapes,
    }


def evaluate(
    plan: str, inputs: Sequence[str], output: str, ranges: bool = False, runtime: bool = True, widen: bool = False
) -> dict[str, Any]:
    """Compute the model's outputs with each value stored in its declared type, by whatever can run each node."""
    loaded = _read(plan)
    steady = _steady(loaded) if runtime else None
    sweep = Sweep(loaded, None, steady)
    sweep.widen = widen

    def rerun(step: Step, operands: list[Operand]) -> list[Any] | None:
        with suppress(Stopped):
            if steady and step.name not in sweep.referenced:
                return steady.run(step, operands)
        return standins.by_reference(step, operands, loaded.own_opsets)

    observer = Ranges(rerun)
    if ranges:
        sweep.observe = observer
    for number, path in enumerate(inputs):
        calls.save(f"{output}.{number}.npz", sweep.run(calls.load(path)))
    return {
        "exact": sweep.exact,
        "referenced": len(sweep.referenced),
        "ranges": observer.found,
        "types": observer.types,
    }


def limits(backend: str, device: str, ir_version: int, opsets: dict[str, int]) -> dict[str, Any]:
    """The highest IR version and opsets, up to the model's own, at which the runtime loads one Identity."""
    models = BACKENDS[backend].part("models")
    body = wire.graph(
        [wire.node("Identity", "", ["x"], ["y"], {})],
        [],
        [wire.value_info("x", "float32", [1])],
        [wire.value_info("y")],
    )

    def loads(imports: dict[str, int], version: int = 7) -> bool:
        try:
            models.open_node(wire.model(body, {"": 13, **imports}, version), device)
        except Stopped:
            return False
        return True

    def highest(start: int, accepts: Any) -> int:
        return start if accepts(start) else next(filter(accepts, range(min(start, 64), 0, -1)), start)

    return {
        "ir_version": highest(ir_version, lambda version: loads({}, version)),
        "opsets": {
            domain: highest(start, lambda version, domain=domain: loads({domain: version}))
            for domain, start in opsets.items()
        },
    }
