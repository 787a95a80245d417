"""The sweeps that the host asks for."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from probes.api.behaviour import Intermediates
from probes.api.errors import BackendError, tolerating_refusal
from probes.api.models import ONNX, Target
from probes.api.trials import Sample
from probes.backends import BACKENDS, reference_backend
from probes.onnx_graph import wire
from probes.runtime import loading, npz
from probes.runtime.divergence import Recording
from probes.runtime.sweep import substitutes
from probes.runtime.sweep.engine import Engine, Operand
from probes.runtime.sweep.interpreter import Failure, Sweep
from probes.runtime.sweep.plan import Plan, Step
from probes.runtime.sweep.ranges import Range, Ranges

#: The runtime whose values stand in for those of another, and which ranges and references come from.
STEADY = (reference_backend(ONNX).name, "cpu")
_NAME_BYTES = 1024


def _read(path: str) -> Plan:
    with open(path, "rb") as file:
        plan: Plan = pickle.load(file)  # the host wrote it a moment ago
    return plan


def _steady(plan: Plan) -> Engine | None:
    with suppress(BackendError):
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


class Culprits(NamedTuple):
    #: By node: how it failed, and the first sample on which it did.
    failures: dict[str, tuple[Failure, Sample]]
    #: By value: the shape that it had.
    shapes: dict[str, list[int]]
    #: What ended the sweep before its last node.
    error: BackendError | None = None


def _announce(file: IO[bytes], name: str) -> None:
    file.seek(0)
    file.write(name.encode().ljust(_NAME_BYTES, b"\0"))


def culprits(
    plan: str,
    target: Target,
    samples: Sequence[Sample],
    progress: str,
    fatal: dict[str, Failure],
    halved: Sequence[str],
) -> Culprits:
    """Run every node on the target. The nodes in ``halved`` get float16, and then the outputs go to ``expected``.

    The node that is being run is kept in the file ``progress``. If it ends or spoils the process, the host
    asks again with it in ``fatal``.
    """
    loaded, place = _read(plan), (target.backend, target.device)
    sweep = Sweep(loaded, Engine(*place, loaded.opsets), None if place == STEADY else _steady(loaded))
    sweep.failures.update(fatal)
    sweep.adapt = _in_half(set(halved))
    found = Culprits({}, {})

    def note_shapes(step: Step, _: Sequence[Operand], results: list[Any]) -> None:
        for name, value in zip(step.outputs, results):
            if isinstance(value, np.ndarray):
                found.shapes.setdefault(name, list(value.shape))

    sweep.observe = note_shapes
    with open(progress, "wb", buffering=0) as file:
        sweep.announce = partial(_announce, file)
        for sample in samples:
            results = sweep.run(npz.load(sample.inputs))
            for name, failure in sweep.failures.items():
                found.failures.setdefault(name, (failure, sample))
            if halved:
                npz.save(sample.expected, results)
    return found


def intermediates(plan: str, target: Target, call: str, folder: str) -> Intermediates:
    """What each node gives on the target, from what the earlier ones gave there."""
    loaded, place = _read(plan), (target.backend, target.device)
    sweep = Sweep(loaded, Engine(*place, loaded.opsets), None if place == STEADY else _steady(loaded))
    recording = Recording()
    positions: dict[str, int] = {}

    def note(step: Step, _: Sequence[Operand], results: list[Any]) -> None:
        parents = [positions[name] for name in step.inputs if name in positions]
        for name, value in zip(step.outputs, results):
            if isinstance(value, np.ndarray):
                positions[name] = recording.add(step.name, step.op_type, value, parents)

    sweep.observe = note
    sweep.run(npz.load(call))
    recording.outputs = {name: positions[name] for name in loaded.graph.outputs if name in positions}
    return recording.save(folder)


class Values(NamedTuple):
    """What computing a model node by node showed."""

    #: The samples on which some value had to be guessed. Their outputs are not written.
    inexact: list[Sample]
    #: Whether a reference stood in for some node.
    used_references: bool
    ranges: dict[str, Range]
    #: By value, for the ops outside the standard domain.
    types: dict[str, str]


def compute(plan: str, samples: Sequence[Sample], ranges: bool, widen: bool, runtime: bool = True) -> Values:
    """With each value stored in its declared type, by whatever can run each node. The outputs go to ``expected``."""
    loaded = _read(plan)
    steady = _steady(loaded) if runtime else None
    sweep = Sweep(loaded, None, steady)
    sweep.widen = widen

    def rerun(step: Step, operands: list[Operand]) -> list[Any] | None:
        with tolerating_refusal():
            if steady and step.name not in sweep.referenced:
                return steady.run(step, operands)
        return substitutes.by_reference(step, operands, loaded.own_opsets)

    observer = Ranges(rerun)
    if ranges:
        sweep.observe = observer
    inexact = []
    for sample in samples:
        sweep.exact = True
        outputs = sweep.run(npz.load(sample.inputs))
        if sweep.exact:
            npz.save(sample.expected, outputs)
        else:
            inexact.append(sample)
    return Values(inexact, bool(sweep.referenced), observer.found, observer.types)


class Versions(NamedTuple):
    ir: int
    opsets: dict[str, int]


def limits(backend: str, device: str, own: Versions) -> Versions:
    """The highest versions, up to the model's own, at which the runtime loads one Identity."""
    node = wire.node("Identity", "", ["x"], ["y"], {})
    body = wire.graph([node], [], [wire.value_info("x", "float32", [1])], [wire.value_info("y")])

    def loads(imports: dict[str, int], version: int = 7) -> bool:
        try:
            BACKENDS[backend].library().open_node(wire.model(body, {"": 13, **imports}, version), device)
        except BackendError:
            return False
        return True

    def highest(start: int, accepts: Any) -> int:
        return start if accepts(start) else next(filter(accepts, range(min(start, 64), 0, -1)), start)

    opsets = {
        domain: highest(start, lambda version, domain=domain: loads({domain: version}))
        for domain, start in own.opsets.items()
    }
    return Versions(highest(own.ir, lambda version: loads({}, version)), opsets)
