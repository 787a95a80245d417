"""The kinds of fault that block a model, and the findings that they fold into. A kind is one entry."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from doctor.findings import releases
from doctor.findings.op_names import op_named
from doctor.report import Finding
from doctor.wording import count, gist, some
from matrix import atlas
from matrix.catalog import Catalog
from matrix.environment import Environment
from probes import dtypes
from probes.outcome import Cell


class Fault(NamedTuple):
    kind: str
    #: The graph's own name for the node, and the name by which the user knows it. Empty for the whole model.
    node: str = ""
    label: str = ""
    op: str = ""
    detail: str = ""
    #: The backend and device that it is a fault on. Empty if it is one anywhere.
    target: str = ""
    #: A dtype in which the node does run there, or ``cpu``.
    works_as: str | None = None
    #: For a version that is too new: the domain, or ``ir``, and the highest that the runtime takes.
    limit: tuple[str, int] | None = None


class Kind(NamedTuple):
    """The texts may use {target}, {ops} and {nodes}."""

    title: str
    cause: str
    fix: str
    #: ``doctor repair`` can often mend it, with these further flags.
    repair: str | None = None


KINDS = {
    "missing-weights": Kind(
        "A file with the model's weights is missing or cut off",
        "The model keeps weights in another file, which must travel with it.",
        "Copy that file beside the model under that name, or export the model again.",
    ),
    "version-too-new": Kind(
        "The model is too new for {target}", "", "Upgrade the runtime, or lower the model's version.", ""
    ),
    "op-too-new": Kind(
        "{ops} is in a newer opset than {target} knows",
        "In the opsets that the runtime takes, the op is absent or means something else.",
        "Upgrade the runtime, export at a lower opset, or have the op spelled out.",
        "",
    ),
    "invalid-types": Kind(
        "The types of {nodes} are invalid or stale",
        "A float16 converter usually leaves this behind.",
        "Mend the types.",
        "",
    ),
    "stale-shapes": Kind(
        "The shapes noted for {nodes} are stale",
        "The graph was edited, and its annotations were not.",
        "Drop the annotations.",
        "",
    ),
    "invalid-node": Kind("{target} rejects {ops}", "", "Export the model again, or correct the node."),
    "invalid-graph": Kind(
        "The graph is broken at {nodes}", "", "Export the model again: a tool that edited it left it incomplete."
    ),
    "no-kernel": Kind(
        "{target} has no kernel for {ops}", "", "Run it in another dtype, or formulate it otherwise.", ""
    ),
    "other-provider-op": Kind(
        "{target} cannot run {ops}, which was fused for another provider",
        "ONNX Runtime's optimizers write such ops for CUDA.",
        "Run the model on that provider, use the unoptimized model, or rewrite the ops as standard ones.",
        "",
    ),
    "custom-op": Kind(
        "{ops} is a custom op, and its library is not loaded",
        "Its code does not come with the model.",
        "Get the library from the model's author and load it (SessionOptions.register_custom_ops_library, "
        "or OpenVINO's Core.add_extension), or export the model without that op.",
    ),
    "converter-lacks-op": Kind(
        "The converter for {target} lacks {ops}",
        "It has no translation for that.",
        "Express the op through others, move it out of the model, or take another path.",
    ),
    "conversion-fails": Kind(
        "The model does not convert for {target}", "", "Take another path, or another release of the converter."
    ),
    "frozen-size": Kind(
        "A size is frozen in {nodes}",
        "The model declares dynamic axes and does not run at every size: a size became a constant at export.",
        "Export again with sizes taken from tensors (x.shape[0], not len(x) or int(...)), "
        "or keep to one size and name it with --shape.",
    ),
    "run-failure": Kind(
        "{ops} fails when {target} runs it", "", "Check the inputs. If they are right, export the model again."
    ),
    "crash": Kind("{target} crashes on {ops}", "", "Upgrade the runtime, or run the node in another dtype.", ""),
    "model-fails": Kind("{target} fails on the model as a whole", "", "Take another path."),
    "float16-overflow": Kind(
        "float16 overflows in {nodes}",
        "It holds nothing above 65504. A CPU may hide that by computing in float32; a GPU gives infinity or NaN.",
        "Keep those regions in float32.",
        "--dtype float16",
    ),
    "float16-rounding": Kind(
        "Rounding to float16 harms {nodes}", "", "Keep those nodes in float32.", "--dtype float16"
    ),
    "rounded-scales": Kind(
        "A float16 converter rounded the scales of {nodes}",
        "The model runs, and may resize to one less than was meant: with 1/3, 6 becomes 1.",
        "Restore the scales.",
        "",
    ),
    "inaccurate": Kind("{target} changes the model's results", "", "Take another path, or a wider dtype."),
    "not-finite": Kind(
        "The model gives NaN or infinity", "It starts at these nodes.", "Check the inputs, and what these nodes get."
    ),
    "cpu-fallback": Kind(
        "{target} quietly runs {nodes} on the CPU",
        "The provider has no kernel for them, so their tensors are copied to the CPU and back on every run.",
        "Use a dtype or an opset that the provider has kernels for, or accept the copies.",
    ),
}
_EXAMPLES = 3


def _finding(faults: Sequence[Fault], severity: str, repair: str, evidence: Sequence[str], made_up: bool) -> Finding:
    first, kind = faults[0], KINDS[faults[0].kind]
    nodes = list(dict.fromkeys(fault.label for fault in faults if fault.label))
    words = {"target": first.target, "ops": some((fault.op for fault in faults), 2), "nodes": count(len(nodes), "node")}
    distinct = list({fault.op: fault for fault in reversed(faults) if fault.detail}.values())
    distinct.sort(key=faults.index)
    lines = [f"{fault.label}: {gist(fault.detail, 260)}".removeprefix(": ") for fault in distinct[:_EXAMPLES]]
    ways = list(dict.fromkeys(fault.works_as for fault in faults))
    checked = (
        f" It runs {'on the CPU' if ways == ['cpu'] else 'in ' + some(map(str, ways))} (checked)." if all(ways) else ""
    )
    doubt = ["The inputs were made up, and may be the cause: give real ones with --inputs."] * (
        made_up and first.kind in ("run-failure", "frozen-size", "not-finite", "inaccurate")
    )
    command = f"{repair} {kind.repair}".strip() if repair and kind.repair is not None else ""
    cause = "\n".join(filter(None, [kind.cause, *lines, *doubt]))
    return Finding(
        first.kind, severity, kind.title.format(**words), cause, f"{kind.fix}{checked}", command, nodes, evidence
    )


def _cells(faults: Sequence[Fault], backend: str, device: str) -> list[Cell]:
    catalog = Catalog(use_cache=False)
    named = dict.fromkeys(fault.op.partition(" in ")[::2] for fault in faults)
    ops = ((op_named(name, catalog), dtypes.canonical(dtype)) for name, dtype in named)
    return list(dict.fromkeys(Cell(backend, device, dtype, op) for op, dtype in ops if op))


def _with_releases(finding: Finding, faults: Sequence[Fault], environment: Environment | None) -> Finding:
    """Add what the atlas knows of the ops, or of the version, that the runtime lacks."""
    backend, device, *_ = [*finding.evidence[0].rpartition(":")[2].split("/"), ""]
    info = environment and environment.backends.get(backend)
    advice = releases.Advice()
    if finding.id in ("no-kernel", "crash"):
        advice = releases.advise(_cells(faults, backend, device), info.version if info else "")
    elif finding.id == "version-too-new" and backend == "onnxruntime":
        needs = (re.match(r"It has (IR version|opset) (\d+)", fault.detail) for fault in faults)
        each = [releases.for_format(need[1].split()[0].lower(), int(need[2])) for need in needs if need]
        advice = max(each, key=lambda one: (not one.release, atlas.order(one.release)), default=advice)
    # Unless the interpreter is known, a command might upgrade another one.
    return releases.added(finding, advice if environment else advice._replace(release=""), backend, environment or ())


def fold(
    found: Iterable[tuple[Fault, str]],
    severity: str,
    repair: str = "",
    made_up: bool = False,
    environment: Environment | None = None,
) -> list[Finding]:
    """``found`` has each fault with the id of the path that met it. ``repair`` is the command for this model."""
    groups: dict[tuple[str, str], dict[Fault, None]] = {}
    paths: dict[tuple[str, str], dict[str, None]] = {}
    for fault, path in found:
        groups.setdefault((fault.kind, fault.target), {})[fault] = None
        paths.setdefault((fault.kind, fault.target), {})[path] = None
    order = list(KINDS)
    return [
        _with_releases(
            _finding(list(groups[key]), severity, repair, list(paths[key]), made_up), list(groups[key]), environment
        )
        for key in sorted(groups, key=lambda key: order.index(key[0]))
    ]
