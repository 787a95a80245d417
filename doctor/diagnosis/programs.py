"""The findings about a whole program: one for each cause and line."""

import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from doctor.diagnosis import faults as folding
from doctor.diagnosis.catalogue import MODULE_FAULTS, Entry
from doctor.report import Finding, Severity
from doctor.wording import gist, listed, pip, place, some
from matrix.environment import Environment
from probes.api.faults import Fault, FaultKind, SourceLine
from probes.runtime.user_code import as_typed
from probes.watch.events import Uncaught

_LOADS_ON_CPU = "The model loads on the CPU (checked). If that is meant, ask only for it."
_CRASH_LINE = re.compile(r'File "(.+\.py)", line (\d+) in')
#: The fields are those of ``MODULE_FAULTS``, and {device} and {works_as}.
_ENTRIES: dict[FaultKind, Entry] = {
    **MODULE_FAULTS,
    "device-unavailable": Entry(
        "The program asks for {device}, which torch cannot use here",
        "",
        "It runs on the CPU (checked). Choose the device at run time, or run `doctor` to see why there is no {device}.",
    ),
    "device-mismatch": MODULE_FAULTS["device-mismatch"]._replace(
        fix="Move the operands to {works_as} (checked). Register tensors as buffers, or make them with device=x.device."
    ),
    "dtype-mismatch": MODULE_FAULTS["dtype-mismatch"]._replace(fix="Convert the operands to {works_as} (checked)."),
    "no-kernel": MODULE_FAULTS["no-kernel"]._replace(
        fix="Each runs {fallbacks} (checked). Run the whole model so, or only these ops, with `doctor run --fix` or:"
    ),
    "constant-too-large": Entry(
        "A constant does not fit {dtype} in {ops}",
        "",
        "Use the dtype's own limit, such as torch.finfo(x.dtype).min for a mask (checked).",
        id="float16-overflow",
    ),
    "not-for-numpy": Entry("NumPy cannot take this tensor", "", "Call {works_as} on it first (checked)."),
    "float16-overflow": MODULE_FAULTS["float16-overflow"]._replace(
        fix="Compute that in float32, in which its values fit (checked), or in bfloat16, which has its range."
    ),
    "not-finite": Entry(
        "NaN or infinity starts at {ops}",
        "It reaches a loss, a gradient, a weight or a result.",
        "Keep what it gets within its domain, as with a clamp or an epsilon. In float16 one under 6e-8 is zero.",
    ),
    "clipped-while-scaled": Entry(
        "Gradients are clipped before they are unscaled",
        "",
        "Call scaler.unscale_(optimizer) before you clip.",
    ),
    "provider-lost": Entry(
        "A session that asks for {device} runs on the CPU",
        "ONNX Runtime only warns.",
        f"{_LOADS_ON_CPU} `doctor` says why there is no {{device}}.",
    ),
    "slow-dtype": Entry(
        "{dtype} is many times slower than float32 on this CPU",
        "",
        "Use float32 here (timed).",
        severity=Severity.INFO,
    ),
}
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
    "clipped-while-scaled": "Scaled the threshold of {ops}, from the second step on",
}


class Repair(NamedTuple):
    """Something that was done to get the program past a fault."""

    summary: str
    where: tuple[SourceLine, ...]

    def to_json(self) -> dict[str, Any]:
        return {"summary": self.summary, "nodes": [f"{line.file}:{line.line}" for line in self.where[:1]]}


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
    finding = folding.of_modules(faults, _ENTRIES[first.kind], _words(faults))
    if first.kind == "provider-lost" and first.device == "cuda" and "onnxruntime-gpu" not in environment.stack.packages:
        command = "\n".join(pip(environment, one) for one in ("uninstall -y onnxruntime", "install onnxruntime-gpu"))
        fix = f"{_LOADS_ON_CPU} For a GPU, install its build:"
        return finding._replace(fix=fix, command=command)
    return finding


def fold(faults: Iterable[Fault], environment: Environment) -> list[Finding]:
    return [_finding(group, environment) for group in _groups(faults)]


def repairs_for(faults: Iterable[Fault]) -> Iterator[Repair]:
    for group in _groups(fault for fault in faults if fault.kind in _REPAIRS):
        words = {**folding.words_for(group), **_words(group), "ops": listed(map(folding.called, group))}
        yield Repair(_REPAIRS[group[0].kind].format_map(words), group[0].where)


def at_lines(findings: Iterable[Finding], where: Sequence[SourceLine]) -> list[Finding]:
    """With the program's lines after those that a finding has of its own."""
    return [finding._replace(where=list(dict.fromkeys((*finding.where, *where)))) for finding in findings]


def _recognised(text: str) -> list[Finding]:
    from doctor.diagnosis.logs.kinds import KINDS
    from doctor.diagnosis.logs.ranking import weigh
    from doctor.diagnosis.logs.reading import Piece
    from doctor.diagnosis.logs.scanning import Scan

    scan = Scan(KINDS).read([Piece(b"", text.encode(errors="replace"), b"", 1)])
    raised = {name: [one for one in found.values() if not one.is_source] for name, found in scan.sightings.items()}
    return [diagnosis.finding._replace(log=()) for diagnosis in weigh(KINDS, raised, scan.clues)]


def explained(errors: Sequence[Uncaught]) -> Iterator[Finding]:
    """The error of a launcher or of a parent only repeats its child's."""
    told: list[str] = []
    for error in errors:
        is_echo = any(message in error.traceback for message in told) or (error.is_about_a_child and bool(told))
        told.append(error.message)
        if is_echo:
            continue
        title = f"The program raises {gist(error.message, 160)}"
        unknown = Finding(
            "uncaught-error", Severity.ERROR, title, "", "Mend that line: what follows it was not watched."
        )
        for finding in _recognised(error.traceback) or [unknown]:
            raised = "" if finding is unknown and len(error.message) <= 160 else gist(error.message, 400)
            cause = "\n".join(filter(None, (finding.cause, raised, error.seen)))
            yield finding._replace(cause=cause or "Nothing catches it.", where=error.where)


def failure(status: int, crash: str) -> Finding:
    """For a program that failed with no exception. ``crash`` is what ``faulthandler`` wrote, if anything."""
    how = f"is ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exits with status {status}"
    lines = [SourceLine(file, int(line)) for file, line in _CRASH_LINE.findall(crash)]
    own = [line for line in lines if not re.search(r"-packages|optdoctor_probes|[/\\]lib[/\\]python", line.file)]
    cause = crash.partition("\n")[0] or "It raised no error that could be watched."
    fix = "Its own output, above, may say why."
    return Finding("program-failed", Severity.ERROR, f"The program {how}", cause, fix, where=as_typed(own))


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """What a loop or several processes meet at one line is told once."""
    first: dict[object, Finding] = {}
    for finding in findings:
        first.setdefault((finding.id, finding.title, tuple(finding.where[:1])), finding)
    return list(first.values())
