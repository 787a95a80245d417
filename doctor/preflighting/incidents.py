"""From what a pass of a torch model met to findings. A kind is one entry."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from doctor.report import ERROR, WARNING, Finding
from doctor.wording import count, gist, listed, place, some


class Kind(NamedTuple):
    """The texts may use {ops}, {modules}, {dtype}, {place}, {ways} and {tensors}."""

    id: str
    title: str
    cause: str
    fix: str
    command: str = ""
    severity: str = ERROR


KINDS = {
    "mixed-devices": Kind(
        "device-mismatch",
        "Tensors on different devices meet in {modules}",
        "{tensors}",
        "Move the inputs and every weight to one device. Register other tensors as buffers, or make them "
        "with device=x.device.",
    ),
    "mixed-dtypes": Kind(
        "dtype-mismatch",
        "Tensors of different dtypes meet in {modules}",
        "{tensors}",
        "Convert the inputs and every weight to one dtype. Register other tensors as buffers, or make them "
        "with dtype=x.dtype.",
    ),
    "promoted": Kind(
        "dtype-mismatch",
        "The inputs and the weights differ in dtype in {modules}",
        "{tensors} torch raises nothing here, and may compute in the wider dtype.",
        "Convert the inputs and every weight to one dtype.",
        severity=WARNING,
    ),
    "no-kernel": Kind(
        "no-kernel",
        "torch on {place} has no kernel for {ops} in {dtype}",
        "",
        "Each runs {ways} (checked). Run the whole model so, or only these ops:",
        "with doctor.fallbacks():\n    output = model(*inputs)",
    ),
    "overflow": Kind(
        "float16-overflow",
        "float16 overflows in {modules}",
        "It holds nothing above 65504.",
        "Keep those modules in float32, in which their values fit (checked), or use bfloat16, which has its range.",
    ),
    "not-finite": Kind(
        "not-finite",
        "The model gives NaN or infinity in {dtype}",
        "",
        "Check the inputs, and what this op gets. In float16 an epsilon under 6e-8 is zero.",
    ),
    "no-gradient": Kind(
        "no-gradient",
        "The model cannot be trained",
        "",
        "Return tensors that were neither detached nor computed under no_grad.",
    ),
    "fails": Kind(
        "run-failure",
        "The model fails in {ops}",
        "No other dtype or device gets round that, so nothing after it was checked.",
        "Check the example inputs: a tensor, a tuple of arguments or a dict of keywords.",
    ),
}
_MODULES_AN_OP = 3


def _op(seen: Any) -> str:
    """By the name that the model calls it by, if it has one."""
    name = seen.function if seen.function and not seen.function.startswith("__") else seen.incident.op
    return f"{name} (backward)" if seen.backward and "backward" not in name else name


def _tensors(rehearsal: Any) -> str:
    inputs = some((f"{name} {dtype} on {device}" for name, (dtype, device) in rehearsal.inputs.items()), 5)
    weights = ", ".join(f"{dtype} on {device}" for dtype, device in rehearsal.weights)
    return f"Inputs: {inputs or 'none'}. Weights: {weights or 'none'}."


def _finding(kind: Kind, met: Sequence[Any], rehearsal: Any) -> Finding:
    by_op: dict[str, list[Any]] = {}
    for seen in met:
        by_op.setdefault(_op(seen), []).append(seen.incident)
    modules = list(dict.fromkeys(seen.incident.module for seen in met))
    words = {
        "ops": some(by_op),
        "modules": count(len(modules), "module"),
        "dtype": rehearsal.dtype,
        "place": place(rehearsal.device),
        "ways": listed(
            ("on the CPU" if seen.incident.works_as == "cpu" else f"in {seen.incident.works_as}" for seen in met), "or"
        ),
        "tensors": _tensors(rehearsal),
    }
    lines = [
        f"{op} in {some((one.module for one in incidents), _MODULES_AN_OP)}: {gist(incidents[0].message, 260)}"
        for op, incidents in by_op.items()
    ]
    title, cause, fix = (text.format(**words) for text in (kind.title, kind.cause, kind.fix))
    places = list(dict.fromkeys(f"{seen.incident.module} ({_op(seen)})" for seen in met))
    return Finding(
        kind.id, kind.severity, title, "\n".join(filter(None, (cause, *lines))), fix, kind.command, modules, places
    )


def findings_of(rehearsal: Any) -> list[Finding]:
    groups = {name: [seen for seen in rehearsal.seen if seen.incident.kind == name] for name in KINDS}
    return [_finding(KINDS[name], met, rehearsal) for name, met in groups.items() if met]
