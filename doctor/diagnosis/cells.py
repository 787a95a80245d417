"""Fold failing and emulated cells into one finding for each cause."""

from collections import Counter
from collections.abc import Iterator, Sequence

from doctor.diagnosis import releases
from doctor.diagnosis.evidence import Evidence
from doctor.report import Finding, Severity
from doctor.wording import SHORT, count, gist, listed, place, proof, some
from matrix.selection import HEAVY_OPS
from probes.api import outcome as statuses
from probes.api.outcome import Outcome, Status
from probes.backends import BACKENDS
from probes.modes import EDGES

#: For each scenario: the title, what lies behind it, and the code that mends it.
_SCENARIOS = {
    "autocast_statistics": (
        "NNCF loses statistics under autocast",
        "accelerate replaces forward on the model instance, which hides the model from NNCF's tracing.",
        "del model.forward",
    ),
    "int8_saturation": (
        "NNCF's default int8 is inaccurate on this device",
        "Without VNNI, x86 adds 8-bit products in 16 bits, where large values saturate.",
        "advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)",
    ),
    "onnx_export": ("torch cannot export a LayerNorm to ONNX", "The export runs the model in its own dtype.", ""),
}
#: The atlas has no scenarios, and has the op whose kernel this one needs.
_OP_BEHIND = {"onnx_export": "layer_norm"}


def _ids(outcomes: Sequence[Outcome]) -> list[str]:
    return [outcome.cell.id for outcome in outcomes]


def _ops(outcomes: Sequence[Outcome]) -> str:
    return some(outcome.cell.label for outcome in outcomes)


def _dtypes_by_ops(outcomes: Sequence[Outcome]) -> dict[tuple[str, ...], list[str]]:
    ops: dict[str, list[str]] = {}
    for outcome in outcomes:
        ops.setdefault(outcome.cell.dtype, []).append(outcome.cell.label)
    dtypes: dict[tuple[str, ...], list[str]] = {}
    for dtype, names in ops.items():
        dtypes.setdefault(tuple(names), []).append(dtype)
    return dtypes


def _by_dtype(outcomes: Sequence[Outcome]) -> str:
    """``rfft, cdist in float16 and bfloat16; matmul in int8``."""
    return "; ".join(f"{some(ops)} in {listed(dtypes)}" for ops, dtypes in _dtypes_by_ops(outcomes).items())


def _headline(outcomes: Sequence[Outcome]) -> str:
    """The same in fewer words, for a title."""
    groups = _dtypes_by_ops(outcomes)
    if len(groups) > 2:
        return f"{_op_count(outcomes)} in some dtypes"
    names = {ops: ", ".join(ops) if len(ops) <= 3 else count(len(ops), "op") for ops in groups}
    return "; ".join(f"{names[ops]} in {', '.join(SHORT[dtype] for dtype in dtypes)}" for ops, dtypes in groups.items())


def _at(device: str) -> str:
    return "" if device == "cpu" else f" on {device}"


def _fallbacks(outcomes: Sequence[Outcome]) -> str:
    """Only what was run and compared is offered as checked."""
    fallbacks = Counter(outcome.fallback[:2] for outcome in outcomes if outcome.fallback)
    without = [outcome for outcome in outcomes if not outcome.fallback]
    parts = []
    for (summary, verified), _ in fallbacks.most_common(2):
        served = [outcome for outcome in outcomes if outcome.fallback and outcome.fallback.summary == summary]
        scope = "" if len(served) == len(outcomes) else f" for {some((outcome.cell.op for outcome in served), 2)}"
        parts.append(f"{summary}{scope} ({proof(verified, outcomes[0].basis)})")
    if without:
        parts.append(f"use another backend for {_ops(without)}")
    text = "; ".join(parts)
    return f"{text[0].upper()}{text[1:]}."


def _with_releases(finding: Finding, outcomes: Sequence[Outcome], evidence: Evidence) -> Finding:
    """A hang says as much about the machine as about the release."""
    backend, environment = outcomes[0].cell.backend, evidence.environment
    ops = dict.fromkeys(outcome.cell.op for outcome in outcomes)
    finding = finding._replace(where=[line for op in ops for line in evidence.catalog.where(op)])
    cells = [outcome.cell for outcome in outcomes if outcome.status != Status.TIMEOUT]
    cells = [cell._replace(op=_OP_BEHIND.get(cell.op, cell.op)) for cell in cells]
    return releases.added(finding, releases.advise(cells, environment.backends[backend].version), backend, environment)


def _folded(
    name: str, severity: Severity, title: str, outcomes: Sequence[Outcome], fix: str = "", command: str = ""
) -> Finding:
    examples = list({outcome.cell.op: outcome for outcome in reversed(outcomes)}.values())
    examples.sort(key=outcomes.index)
    cause = "\n".join(
        [
            f"{_by_dtype(outcomes)}.",
            *(f"{example.cell.label}: {gist(example.message, 160)}" for example in examples[:2]),
        ]
    )
    return Finding(
        name, severity, title, cause, f"{_fallbacks(outcomes)} {fix}".strip(), command, evidence=_ids(outcomes)
    )


def _op_count(outcomes: Sequence[Outcome]) -> str:
    return count(len({outcome.cell.op for outcome in outcomes}), "op")


def missing_kernels(evidence: Evidence) -> Iterator[Finding]:
    for (backend, device), outcomes in evidence.ops_with(Status.UNSUPPORTED).items():
        serious = evidence.hits_most_models(outcomes)
        outcomes.sort(key=evidence.importance)
        title = f"{BACKENDS[backend].title}{_at(device)} refuses {_headline(outcomes)}"
        finding = _folded("op-unsupported", Severity.WARNING if serious else Severity.INFO, title, outcomes)
        yield _with_releases(finding, outcomes, evidence)


def wrong_results(evidence: Evidence) -> Iterator[Finding]:
    for (backend, device), outcomes in evidence.ops_with(Status.WRONG).items():
        title = f"{BACKENDS[backend].title}{_at(device)} gives wrong results for {_headline(outcomes)}"
        finding = _folded(
            "op-wrong", Severity.WARNING if evidence.hits_most_models(outcomes) else Severity.INFO, title, outcomes
        )
        yield _with_releases(finding, outcomes, evidence)


def crashes(evidence: Evidence) -> Iterator[Finding]:
    for status, verb in ((Status.CRASHED, "crashes"), (Status.TIMEOUT, "hangs")):
        for (backend, device), outcomes in evidence.ops_with(status).items():
            title = f"{BACKENDS[backend].title}{_at(device)} {verb} on {_headline(outcomes)}"
            command = f"doctor reproduce {outcomes[0].cell.id}"
            fix = "This prints a script for a bug report:"
            yield _with_releases(
                _folded(f"op-{status}", Severity.WARNING, title, outcomes, fix, command), outcomes, evidence
            )


def emulation(evidence: Evidence) -> Iterator[Finding]:
    for (backend, device), outcomes in evidence.ops_with(Status.EMULATED).items():
        title = BACKENDS[backend].title
        if moved := [outcome for outcome in outcomes if outcome.runs_as in statuses.ELSEWHERE]:
            where = listed((place(str(outcome.runs_as)) for outcome in moved), "or")
            cause = f"{_by_dtype(moved)}."
            if any(outcome.runs_as == "cpu" for outcome in moved):
                cause += " Each use copies its tensors to the CPU and back."
            fix = "Keep these ops out of hot loops, or use a dtype in which the device has them."
            headline = f"{title} runs {_op_count(moved)} on {where}, not on {device}"
            yield Finding("op-on-cpu", Severity.INFO, headline, cause, fix, evidence=_ids(moved))
        if eager := [outcome for outcome in outcomes if outcome.runs_as == statuses.EAGER]:
            headline, cause = f"torch.compile breaks its graph at {_op_count(eager)}", f"{_by_dtype(eager)}."
            fix = "They run eagerly, and are right. Keep them out of code that is compiled with fullgraph=True."
            yield Finding("graph-break", Severity.INFO, headline, cause, fix, evidence=_ids(eager))
        if widened := [outcome for outcome in outcomes if outcome not in moved and outcome not in eager]:
            # Where the products are native, a few ops in float32 are no reason to avoid the dtype.
            broadly = [outcome.cell.dtype for outcome in widened if outcome.cell.op in HEAVY_OPS]
            widened = [outcome for outcome in widened if outcome.cell.dtype in broadly] or widened
            actual = Counter(outcome.runs_as for outcome in widened).most_common(1)[0][0]
            hides = any(outcome.cell.dtype == "float16" for outcome in widened)
            cause = f"{_op_count(widened)} ({_ops(widened)}) ran in another dtype than asked, mostly {actual}."
            cause += " That gains no speed, and hides float16 overflow that a GPU would hit." if hides else ""
            fix = f"Use {actual} here." if broadly else "Nothing, unless these ops take most of your model's time."
            if actual == "tfloat32":
                fix = "Turn TF32 off where you need all of float32's precision."
            what = f"{listed(broadly)} on {place(device)}" if broadly else f"{_headline(widened)}{_at(device)}"
            yield Finding(
                "dtype-emulated", Severity.INFO, f"{title} only emulates {what}", cause, fix, evidence=_ids(widened)
            )


def scenarios(evidence: Evidence) -> Iterator[Finding]:
    for op, (title, cause, command) in _SCENARIOS.items():
        failed = [
            outcome for outcome in evidence.outcomes if outcome.cell.op == op and outcome.status in statuses.FAILURES
        ]
        if explained := [outcome for outcome in failed if outcome.fallback]:
            seen = f"{title} ({gist(explained[0].message, 70).rstrip(':')})"
            cause = f"Seen in {listed(outcome.cell.dtype for outcome in explained)}. {cause}"
            name, fix = op.replace("_", "-"), _fallbacks(explained)
            finding = Finding(name, Severity.INFO, seen, cause, fix, command, evidence=_ids(explained))
            yield _with_releases(finding, explained, evidence)
        elif failed:  # the known remedy did not help, so the known cause is not claimed
            yield _folded(op.replace("_", "-"), Severity.WARNING, f"The {op} scenario fails", failed)


def suspect_probes(evidence: Evidence) -> Iterator[Finding]:
    """A user's op that fails in full precision wherever it ran is more likely at fault than the backends are."""
    tried: dict[tuple[str, str], list[Outcome]] = {}
    for outcome in evidence.outcomes:
        cell = outcome.cell
        has_result = outcome.status not in (Status.UNAVAILABLE, Status.UNVERIFIED)
        if evidence.catalog.source(cell.op) and cell.dtype not in ("float16", "bfloat16") and has_result:
            tried.setdefault((cell.op, cell.label), []).append(outcome)
    for (op, label), outcomes in tried.items():
        if all(outcome.status in (Status.WRONG, Status.UNSUPPORTED) for outcome in outcomes):
            title = f"Your op {label} fails on every backend that ran it, so the probe may be at fault"
            cause, fix = (
                f"{outcomes[0].cell.id}: {gist(outcomes[0].message)}",
                "Hold its expressions against its reference.",
            )
            if outcomes[0].cell.mode == EDGES:
                fix += " If they are for one size, set free_axes=()."
            where = evidence.catalog.where(op)
            yield Finding("probe-suspect", Severity.WARNING, title, cause, fix, evidence=_ids(outcomes), where=where)


def our_bugs(evidence: Evidence) -> Iterator[Finding]:
    if failed := [outcome for outcome in evidence.outcomes if outcome.status == Status.ERROR]:
        cause = (
            f"This says nothing about the backend. {failed[0].cell.id}: {failed[0].message.strip().splitlines()[-1]}"
        )
        fix = "Please report it to optdoctor, with the output of --json."
        title = f"optdoctor itself failed in {count(len(failed), 'cell')}"
        yield Finding("probe-error", Severity.ERROR, title, cause, fix, evidence=_ids(failed))
