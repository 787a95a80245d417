"""Why an ONNX model fails on a target: every node that is to blame, each with its kind of fault."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from doctor import files
from doctor.checking.bench import Bench, Target, Trial
from doctor.checking.faults import Fault
from doctor.graphs import plan, schemas, walk
from doctor.graphs.model import OnnxModel
from doctor.models.opened import Opened, workspace
from probes.outcome import CRASHED, TIMEOUT
from probes.sweep.runner import Failure

_MOST_CRASHES = 8
_RUNTIME_DOMAINS = (
    "",
    "ai.onnx.ml",
    "com.microsoft",
    "com.microsoft.nchwc",
    "com.ms.internal.nhwc",
)
_NO_KERNEL = re.compile(
    r"NOT_IMPLEMENTED|not implemented|not (yet )?supported|unsupported|kernel not found", re.IGNORECASE
)
_UNREGISTERED = re.compile(r"not a registered|No Op registered|No conversion rule|does not support the following ONNX")
MISFIT = re.compile(
    r"reshape|expand|broadcast|incompatible dimensions|dimension mismatch|shape mismatch", re.IGNORECASE
)


class Diagnosis(NamedTuple):
    faults: list[Fault]
    #: By value: the shape that it had when the nodes ran one at a time.
    shapes: dict[str, list[int]]


def blame(graph: OnnxModel, kind: str, name: str, detail: str, **more: Any) -> Fault:
    node, types = graph.nodes[name], graph.typing.of[name]
    main = plan.principal(types)[0]
    dtype = f" in {types.inputs[main[0]]}" if kind in ("no-kernel", "crash") and main else ""
    return Fault(kind, name, graph.label(name), f"{node.domain}.{node.op_type}".lstrip(".") + dtype, detail, **more)


def _anywhere(graph: OnnxModel) -> Iterator[Fault]:
    """What is wrong with the model whatever runs it."""
    lost = {name: problem for name, place in graph.external.items() if (problem := place.problem())}
    for node in graph.nodes.values() if lost else ():
        yield from (blame(graph, "missing-weights", node.name, lost[name]) for name in node.input if name in lost)
    yield from (Fault("missing-weights", detail=problem) for problem in set(lost.values()))
    for name, problems in graph.typing.faults.items():
        yield blame(graph, "invalid-types", name, "; ".join(dict.fromkeys(problems)))
    for name, values in graph.typing.dangling.items():
        yield blame(graph, "invalid-graph", name, f"it reads '{values[0]}', which no earlier node gives")


def _versions(graph: OnnxModel, limits: dict[str, Any], target: Target) -> Iterator[Fault]:
    versions = {
        "ir": (graph.proto.ir_version, limits["ir_version"]),
        **{domain: (graph.opsets[domain], most) for domain, most in limits["opsets"].items()},
    }
    for domain, (own, most) in versions.items():
        if own > most:
            what = "IR version" if domain == "ir" else f"{domain} opset".strip()
            yield Fault(
                "version-too-new",
                detail=f"It has {what} {own}, and the runtime takes up to {most}.",
                target=target.title,
                limit=(domain, most),
            )
    own, most = versions.get("", (0, 0))
    for node in graph.nodes.values() if own > most else ():
        if not walk.domain_of(node) and schemas.attributes_to_drop(node, own, most) is None:
            since = schemas.schema_of(node.op_type, "", own).since_version
            yield blame(graph, "op-too-new", node.name, f"it needs opset {since}", target=target.title)


def _kind(graph: OnnxModel, name: str, failure: Failure, on_resized_only: bool) -> str:
    domain = walk.domain_of(graph.nodes[name])
    if failure.status == CRASHED:
        return "crash"
    if _UNREGISTERED.search(failure.message):
        return (
            "custom-op"
            if not (domain in _RUNTIME_DOMAINS or domain.startswith("ai.onnx.preview"))
            else "converter-lacks-op"
            if failure.stage == "convert"
            else "invalid-node"
        )
    if on_resized_only:
        return "frozen-size"
    if failure.works_as or _NO_KERNEL.search(failure.message):
        return (
            "other-provider-op"
            if domain and domain != "ai.onnx.ml" and not failure.works_as and failure.stage != "convert"
            else "no-kernel"
        )
    dynamic = any(port.is_dynamic for port in graph.inputs)
    if dynamic and MISFIT.search(failure.message):
        return "frozen-size"
    return "run-failure" if failure.stage == "run" else "invalid-node"


def sweep(
    bench: Bench, model: Opened, target: Target, opsets: dict[str, int] | None = None, **options: Any
) -> Diagnosis:
    """Run the nodes one at a time on the target. A node that kills the worker costs one more pass."""
    graph = model.graph
    assert graph
    folder = workspace(bench.lab)
    progress = os.path.join(folder, "progress")
    arguments = {
        "plan": plan.write(graph, folder, opsets),
        "backend": target.backend,
        "device": target.device,
        "inputs": bench.calls.paths,
        **options,
    }
    crashed: dict[str, str] = {}
    for _ in range(_MOST_CRASHES):
        reply = bench.job(
            target.backend, "probes.sweep.jobs:culprits", model, progress=progress, crashed=crashed, **arguments
        )
        last = (
            files.read_bytes(progress).partition(b"\0")[0].decode(errors="replace")
            if reply.status and os.path.exists(progress)
            else ""
        )
        # A kill from outside, as for memory, is not the node's doing.
        if reply.status != CRASHED or reply.transient or last not in graph.nodes or last in crashed:
            break
        crashed.update(dict.fromkeys(_alike(graph, last), reply.message))
    found: dict[str, list[Any]] = (
        reply.value["failures"]
        if reply.value
        else {name: [*Failure("run", message, status=CRASHED), 0] for name, message in crashed.items()}
    )
    faults = []
    for name, (*fields, call) in found.items():
        failure = Failure(*fields)
        kind = _kind(graph, name, failure, bench.calls.is_resized(call))
        detail = failure.message.replace(f"'{graph.nodes[name].op_type}'", f"'{graph.label(name)}'")
        everywhere = kind in ("custom-op", "frozen-size")
        faults.append(
            blame(
                graph,
                kind,
                name,
                detail,
                target="" if everywhere else target.title,
                works_as=None if everywhere else failure.works_as,
            )
        )
    return Diagnosis(faults, reply.value["shapes"] if reply.value else {})


def _alike(graph: OnnxModel, name: str) -> list[str]:
    """The nodes that are the same op with the same attributes and types, and so would crash as well."""
    node, types = graph.nodes[name], graph.typing.of
    same = (
        other for other in graph.nodes.values() if other.op_type == node.op_type and other.attribute == node.attribute
    )
    return [other.name for other in same if types[other.name].inputs == types[name].inputs]


def _stale_shapes(graph: OnnxModel, shapes: dict[str, list[int]]) -> Iterator[Fault]:
    producers = {name: node.name for node in graph.nodes.values() for name in node.output}
    for value in (value for inner in walk.graphs(graph.proto.graph) for value in (*inner.value_info, *inner.output)):
        actual, dims = shapes.get(value.name), value.type.tensor_type.shape.dim
        if actual is None or not value.type.tensor_type.HasField("shape"):
            continue
        if len(dims) != len(actual) or any(
            dim.dim_value > 0 and dim.dim_value != size for dim, size in zip(dims, actual, strict=True)
        ):
            noted = [dim.dim_value or dim.dim_param or "?" for dim in dims]
            yield blame(
                graph,
                "stale-shapes",
                producers[value.name],
                f"'{value.name}' has shape {actual}, and is annotated {noted}",
            )


def _named_in(graph: OnnxModel, message: str) -> Sequence[str]:
    quoted = re.findall(r"(?:[Nn]ame:? ?'|[Nn]ode ?\()([^')]+)", message)
    return [name for name in dict.fromkeys(quoted) if name in graph.nodes]


def diagnose(bench: Bench, model: Opened, target: Target, trial: Trial) -> Diagnosis:
    """``trial`` is the failed run of the whole model."""
    graph = model.graph
    assert graph
    if trial.status == TIMEOUT:
        return Diagnosis(
            [Fault("model-fails", detail=f"{trial.message}. --timeout gives it longer.", target=target.title)], {}
        )
    faults, opsets = [], None
    if not trial.loaded:
        standard = {domain: version for domain, version in graph.opsets.items() if domain in _RUNTIME_DOMAINS[:2]}
        arguments = {
            "backend": target.backend,
            "device": target.device,
            "ir_version": graph.proto.ir_version,
            "opsets": standard,
        }
        limits = bench.job(target.backend, "probes.sweep.jobs:limits", model, **arguments).value
        faults, opsets = (
            [*_anywhere(graph), *(_versions(graph, limits, target) if limits else ())],
            limits and limits["opsets"],
        )
    swept = sweep(bench, model, target, opsets)
    explained = {fault.node for fault in faults if fault.kind in ("op-too-new", "invalid-graph")}
    faults += [fault for fault in swept.faults if fault.node not in explained]
    faults = faults or list(_stale_shapes(graph, swept.shapes))
    named = [
        blame(graph, "model-fails", name, trial.message, target=target.title)
        for name in _named_in(graph, trial.message)
    ]
    return Diagnosis(faults or named or [Fault("model-fails", detail=trial.message, target=target.title)], swept.shapes)
