"""Why an ONNX model fails on a target: every node that is to blame, each with its kind of fault."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from doctor.evaluation.sweeps import Sweeps
from doctor.evaluation.trials import Run
from doctor.models.graphs import plan, schemas, walk
from doctor.models.graphs.model import OnnxModel
from doctor.models.model import Model
from doctor.wording import title_of
from probes.api.faults import Fault, FaultKind, VersionLimit
from probes.api.models import MODULE, Target
from probes.api.outcome import Status
from probes.api.trials import Sample
from probes.backends import BACKENDS
from probes.runtime.sweep.interpreter import Failure
from probes.runtime.sweep.jobs import Culprits, Versions

_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc")
_NO_KERNEL = re.compile(
    r"NOT_IMPLEMENTED|not implemented|not (yet )?supported|unsupported|kernel not found", re.IGNORECASE
)
_UNREGISTERED = re.compile(r"not a registered|No Op registered|No conversion rule|does not support the following ONNX")
_MISFIT = re.compile(
    r"reshape|expand|broadcast|incompatible dimensions|dimension mismatch|shape mismatch", re.IGNORECASE
)


class Diagnosis(NamedTuple):
    faults: list[Fault]
    #: By value: the shape that it had when the nodes ran one at a time.
    shapes: dict[str, list[int]]


def blame(graph: OnnxModel, kind: FaultKind, name: str, detail: str, target: str = "") -> Fault:
    node, types = graph.nodes[name], graph.typing.of[name]
    main = plan.principal(types)[0]
    dtype = types.inputs[main[0]] if kind in ("no-kernel", "crash") and main else None
    op = f"{node.domain}.{node.op_type}".lstrip(".")
    return Fault(kind, detail, name, graph.label(name), op=op, dtype=dtype or "", target=target)


def _anywhere(graph: OnnxModel) -> Iterator[Fault]:
    """What is wrong with the model whatever runs it."""
    lost = {name: problem for name, place in graph.external.items() if (problem := place.problem())}
    for node in graph.nodes.values():
        yield from (blame(graph, "missing-weights", node.name, lost[name]) for name in node.input if name in lost)
    yield from (Fault("missing-weights", detail=problem) for problem in set(lost.values()))
    for name, problems in graph.typing.faults.items():
        yield blame(graph, "invalid-types", name, "; ".join(dict.fromkeys(problems)))
    for name, values in graph.typing.dangling.items():
        yield blame(graph, "invalid-graph", name, f"it reads '{values[0]}', which no earlier node gives")


def version_faults(graph: OnnxModel, limits: Versions, target: Target) -> Iterator[Fault]:
    versions = {"ir": (graph.proto.ir_version, limits.ir)}
    versions |= {domain: (graph.opsets[domain], most) for domain, most in limits.opsets.items()}
    for domain, (own, most) in versions.items():
        if own > most:
            what = "IR version" if domain == "ir" else f"{domain} opset".strip()
            detail = f"It has {what} {own}, and the runtime takes up to {most}."
            yield Fault("version-too-new", detail, target=title_of(target), limit=VersionLimit(domain, own, most))
    own, most = versions.get("", (0, 0))
    for node in graph.nodes.values():
        if own > most and not walk.domain_of(node) and schemas.attributes_to_drop(node, own, most) is None:
            since = schemas.schema_of(node.op_type, "", own).since_version
            yield blame(graph, "op-too-new", node.name, f"it needs opset {since}", target=title_of(target))


def _kind(graph: OnnxModel, name: str, failure: Failure, on_resized_only: bool) -> FaultKind:
    domain = walk.domain_of(graph.nodes[name])
    if failure.status == Status.CRASHED:
        return "crash"
    if _UNREGISTERED.search(failure.message):
        if domain not in _RUNTIME_DOMAINS and not domain.startswith("ai.onnx.preview"):
            return "custom-op"
        return "converter-lacks-op" if failure.stage == "convert" else "invalid-node"
    if on_resized_only:
        return "frozen-size"
    if failure.works_as or _NO_KERNEL.search(failure.message):
        is_fused = domain not in ("", "ai.onnx.ml") and not failure.works_as and failure.stage != "convert"
        return "other-provider-op" if is_fused else "no-kernel"
    dynamic = any(spec.dynamic_axes for spec in graph.inputs)
    if name in graph.misshapen_nodes:
        return "shape-mismatch"
    if dynamic and _MISFIT.search(failure.message):
        return "frozen-size"
    return "run-failure" if failure.stage == "run" else "invalid-node"


def classify(graph: OnnxModel, target: Target, found: Culprits) -> list[Fault]:
    faults = []
    for name, (failure, sample) in found.failures.items():
        kind = _kind(graph, name, failure, sample.resized)
        message = failure.message.replace(f"'{graph.nodes[name].op_type}'", f"'{graph.label(name)}'")
        fault = blame(graph, kind, name, message)
        everywhere = kind in ("custom-op", "frozen-size", "shape-mismatch")
        faults.append(fault if everywhere else fault._replace(target=title_of(target), works_as=failure.works_as or ""))
    return faults


def _stale_shapes(graph: OnnxModel, shapes: dict[str, list[int]]) -> Iterator[Fault]:
    """An empty value is left out: a runtime gives that for a size that is not valid."""
    producers = {name: node.name for node in graph.nodes.values() for name in node.output}
    for value in (value for inner in walk.graphs(graph.proto.graph) for value in (*inner.value_info, *inner.output)):
        actual, dims = shapes.get(value.name), value.type.tensor_type.shape.dim
        if actual is None or 0 in actual or not value.type.tensor_type.HasField("shape"):
            continue
        if len(dims) != len(actual) or any(
            dim.dim_value > 0 and dim.dim_value != size for dim, size in zip(dims, actual, strict=True)
        ):
            noted = [dim.dim_value or dim.dim_param or "?" for dim in dims]
            detail = f"'{value.name}' has shape {actual}, and is annotated {noted}"
            yield blame(graph, "stale-shapes", producers[value.name], detail)


def _named_in(graph: OnnxModel, message: str) -> Sequence[str]:
    quoted = re.findall(r"(?:[Nn]ame:? ?'|[Nn]ode ?\()([^')]+)", message)
    return [name for name in dict.fromkeys(quoted) if name in graph.nodes]


def of_whole_model(model: Model, target: Target, run: Run) -> Fault:
    """What can be said of a failed run without running anything more."""
    assert run.error
    message = run.error.message
    if run.error.status is Status.TIMEOUT:
        return Fault("model-fails", f"{message}. --timeout gives it longer.", target=title_of(target))
    named = message.partition("with name '")[2].partition("'")[0]
    if run.failed and (
        all(sample.resized for sample in run.failed)
        or (model.is_dynamic and model.spec.format != MODULE and _MISFIT.search(message))
    ):
        return Fault("frozen-size", message, label=named)
    return Fault("model-fails", message, label=named, target=title_of(target))


def diagnose(sweeps: Sweeps, model: Model, target: Target, run: Run, samples: Sequence[Sample]) -> Diagnosis:
    """``run`` is the failed one of the whole model."""
    graph, error = model.graph, run.error
    assert graph and error
    if error.status is Status.TIMEOUT or not BACKENDS[target.backend].runs_nodes:
        return Diagnosis([*_anywhere(graph)] or [of_whole_model(model, target, run)], {})
    faults, limits = [], None
    if not run.failed:
        standard = {domain: version for domain, version in graph.opsets.items() if domain in _RUNTIME_DOMAINS[:2]}
        limits = sweeps.limits(target.backend, target.device, Versions(graph.proto.ir_version, standard))
        faults = [*_anywhere(graph), *(version_faults(graph, limits, target) if limits else ())]
    calls = list({sample.inputs: sample for sample in (*samples, *run.failed[:1])}.values())
    found = sweeps.culprits(model, target, calls, limits.opsets if limits else {})
    explained = {fault.node for fault in faults if fault.kind in ("op-too-new", "invalid-graph")}
    faults += [fault for fault in classify(graph, target, found) if fault.node not in explained]
    faults = faults or list(_stale_shapes(graph, found.shapes))
    named = [
        blame(graph, "model-fails", name, error.message, title_of(target)) for name in _named_in(graph, error.message)
    ]
    return Diagnosis(faults or named or [Fault("model-fails", error.message, target=title_of(target))], found.shapes)
