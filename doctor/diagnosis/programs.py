"""The findings about a whole program: one for each cause and line."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from doctor.diagnosis import faults as folding
from doctor.diagnosis.catalogue import PROGRAM_FAULTS
from doctor.diagnosis.devices import cuda_setup
from doctor.report import Finding, Severity
from doctor.wording import gist, listed, pip, place, some
from matrix.environment import Environment
from probes.api.faults import Fault, FaultKind, SourceLine

#: What the watcher does to get past each kind of fault.
_REPAIRS: dict[FaultKind, str] = {
    "device-unavailable": "Kept on the CPU what was meant for {device}",
    "device-mismatch": "Moved the operands of {ops} to {works_as}",
    "dtype-mismatch": "Converted the operands of {ops} to {works_as}",
    "no-kernel": "Ran {ops} {fallbacks}",
    "constant-too-large": "Gave {ops} the limit of {dtype} for its constant",
    "not-for-numpy": "Called {works_as} before .numpy()",
    "epsilon-vanishes": "Let {ops} step float32 copies of its weights",
    "scaler-with-float16": "Unscaled float16 gradients",
    "scaler-with-bfloat16": "Unscaled bfloat16 gradients",
    "autocast-refuses": "Ran {ops} in float32, outside autocast",
    "clipped-while-scaled": "Scaled the threshold of {ops}, from the second step on",
}


class AppliedFix(NamedTuple):
    """Something that was done to get the program past a fault."""

    summary: str
    where: tuple[SourceLine, ...]
    modules: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {"summary": self.summary, "nodes": self.modules, "where": [line._asdict() for line in self.where]}


def _groups(faults: Iterable[Fault]) -> Iterable[list[Fault]]:
    """A missing device is one cause, wherever it is asked for."""
    groups: dict[object, list[Fault]] = {}
    for fault in faults:
        line = fault.device if fault.kind == "device-unavailable" else fault.where[:1]
        groups.setdefault((fault.kind, line), []).append(fault)
    return groups.values()


def _words(faults: Sequence[Fault]) -> dict[str, str]:
    return {
        "target": f"torch on {place(faults[0].device)}",
        "device": faults[0].device,
        "works_as": listed((fault.works_as for fault in faults), "or"),
        "nodes": some(fault.module or folding.called(fault) for fault in faults),
    }


def not_examined(why: str, where: Sequence[SourceLine]) -> Finding:
    fix = "Check that part on its own, as with `doctor check` or doctor.preflight."
    return Finding(
        "not-examined", Severity.INFO, "One of the checks could not be made", gist(why, 400), fix, where=where
    )


def _finding(faults: Sequence[Fault], environment: Environment) -> Finding:
    first = faults[0]
    if first.kind == "not-examined":
        return not_examined(first.detail, first.where)
    finding = folding.of_modules(faults, PROGRAM_FAULTS[first.kind], _words(faults))
    if first.kind == "not-finite" and first.dtype == "float16":
        return finding._replace(fix=f"{finding.fix} In float16 an epsilon under 6e-8 is zero.")
    if first.kind == "provider-lost" and first.device == "cuda" and "onnxruntime-gpu" not in environment.stack.packages:
        steps = "uninstall -y onnxruntime", cuda_setup(environment).onnxruntime()
        command = "\n".join(pip(environment, one) for one in steps)
        fix = f"{finding.fix} For a GPU, install its build:"
        return finding._replace(fix=fix, command=command)
    return finding


def fold(faults: Iterable[Fault], environment: Environment) -> list[Finding]:
    return [_finding(group, environment) for group in _groups(faults)]


def _was_repaired(fault: Fault) -> bool:
    """A loss that CUDA would refuse runs as it is on a CPU."""
    return fault.kind in _REPAIRS and (fault.kind != "autocast-refuses" or bool(fault.works_as))


def repairs_for(faults: Iterable[Fault]) -> Iterator[AppliedFix]:
    for group in _groups(fault for fault in faults if _was_repaired(fault)):
        words = {**folding.words_for(group), **_words(group), "ops": listed(map(folding.called, group))}
        modules = tuple(dict.fromkeys(fault.module for fault in group if fault.module))
        yield AppliedFix(_REPAIRS[group[0].kind].format_map(words), group[0].where, modules)


def at_lines(findings: Iterable[Finding], where: Sequence[SourceLine]) -> list[Finding]:
    """With the program's lines after those that a finding has of its own."""
    return [finding._replace(where=list(dict.fromkeys((*finding.where, *where)))) for finding in findings]


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """What a loop or several processes meet at one line is told once."""
    first: dict[object, Finding] = {}
    for finding in findings:
        first.setdefault((finding.id, finding.title, tuple(finding.where[:1])), finding)
    return list(first.values())
