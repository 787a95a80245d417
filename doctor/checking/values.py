"""An ONNX model's true values: a reference for its outputs, and what float16 would do to each node."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx

from doctor.checking.bench import Bench
from doctor.checking.culprits import blame
from doctor.checking.faults import Fault
from doctor.graphs import plan
from doctor.graphs.model import OnnxModel
from doctor.models.opened import Opened, workspace
from probes.sweep import jobs
from probes.sweep.ranges import HALF_MAX, HARM_DB, Range


class Values(NamedTuple):
    #: The prefix of the files with the outputs. They are true only if ``exact``.
    outputs: str
    exact: bool
    #: How they were computed, for the report.
    method: str
    ranges: dict[str, Range]
    types: dict[str, str]


def _in_worker(bench: Bench, model: Opened, arguments: dict[str, Any]) -> dict[str, Any] | None:
    backend, device = jobs.STEADY
    graph = model.graph
    assert graph
    if bench.lab.backend(backend).why_unavailable(device):
        return None
    standard = {"": graph.opsets.get("", 13)}
    limits = bench.job(
        backend, "probes.sweep.jobs:limits", model, backend=backend, device=device, ir_version=7, opsets=standard
    ).value
    path = plan.write(graph, workspace(bench.lab), limits and limits["opsets"])
    found: dict[str, Any] | None = bench.job(backend, "probes.sweep.jobs:evaluate", model, plan=path, **arguments).value
    return found


def evaluate(bench: Bench, model: Opened, ranges: bool = False, widen: bool = False) -> Values:
    """Node by node, each value in its declared type. If the stack cannot do it, ONNX's evaluator does it here."""
    assert model.graph
    arguments: dict[str, Any] = {
        "inputs": bench.calls.paths,
        "output": bench.new_prefix(),
        "ranges": ranges,
        "widen": widen,
    }
    found = _in_worker(bench, model, arguments)
    method = "the original, node by node on ONNX Runtime" + (
        " and on numpy references" if found and found["referenced"] else ""
    )
    if not found or not (found["exact"] or bench.lab.stack.packages.get("onnx") == onnx.__version__):
        found = jobs.evaluate(plan.write(model.graph, workspace(bench.lab)), runtime=False, **arguments)
        method = "the original on ONNX's reference evaluator"
    return Values(
        arguments["output"],
        found["exact"],
        method,
        {name: Range(*item) for name, item in found["ranges"].items()},
        found["types"],
    )


def float16_hazards(graph: OnnxModel, ranges: dict[str, Range]) -> Iterator[Fault]:
    """A node that only reads a value that is too large is healthy: the one that gives it is to blame."""
    fed = {port.name for port in graph.inputs}
    large = {value for name, seen in ranges.items() if seen.largest > HALF_MAX for value in graph.nodes[name].output}
    for name, seen in ranges.items():
        reads = graph.nodes[name].input
        if seen.largest > HALF_MAX:
            yield blame(graph, "float16-overflow", name, f"its result reaches {seen.largest:.3g}")
        elif seen.largest_constant > HALF_MAX:
            yield blame(graph, "float16-overflow", name, f"one of its constants reaches {seen.largest_constant:.3g}")
        elif seen.largest_input > HALF_MAX and large.isdisjoint(reads) and not fed.isdisjoint(reads):
            yield blame(graph, "float16-overflow", name, f"the model's input reaches {seen.largest_input:.3g}")
        elif seen.vanishing and seen.snr_db < HARM_DB:
            yield blame(graph, "float16-rounding", name, "a tiny constant that it needs becomes zero")
        elif seen.snr_db < HARM_DB:
            harm = (
                f"its result falls to {max(seen.snr_db, 0):.0f} dB"
                if seen.snr_db
                else "its result changes its size or its integers"
            )
            yield from (
                blame(graph, "float16-rounding", node, harm if node == name else "") for node in (name, *seen.shaped_by)
            )


def halvable(graph: OnnxModel) -> list[str]:
    """The nodes that compute in float32 and whose schema admits float16."""
    found = []
    for name, types in graph.typing.of.items():
        main = plan.principal(types)[0]
        if types.slots and main and types.inputs[main[0]] == "float32" and "float16" in types.slots[0][main[0]].allowed:
            found.append(name)
    return found
