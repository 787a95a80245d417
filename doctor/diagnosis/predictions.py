"""Hold the ops that a model or a program uses against the cells of a machine that is not here."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from doctor.report import Finding, Severity
from doctor.wording import count, gist, listed, proof, some, title_of
from matrix.target_machine import TargetMachine
from probes import dtypes
from probes.api.models import Target
from probes.api.op_uses import PRODUCTS, OpUse
from probes.api.outcome import FAILURES, Cell, Outcome, Status, mostly_emulated
from probes.backends.torch import BACKEND as TORCH
from probes.modes import BACKWARD

_VERBS = {
    Status.UNSUPPORTED: "is refused",
    Status.WRONG: "gives wrong results",
    Status.CRASHED: "crashes",
    Status.TIMEOUT: "hangs",
}


class OpPrediction(NamedTuple):
    """A use, and the cell that stands for it there. With none, nothing is known of it."""

    use: OpUse
    outcome: Outcome | None

    @property
    def fails(self) -> bool:
        return self.outcome is not None and self.outcome.status in FAILURES

    @property
    def name(self) -> str:
        return f"the gradient of {self.use.name}" if self.use.needs_gradient else self.use.name

    @property
    def title(self) -> str:
        return f"{self.name} in {self.use.dtype}"


def _looked_up(machine: TargetMachine, target: Target, use: OpUse) -> Iterator[OpPrediction]:
    """In torch, no op runs in a dtype that the device has no tensors of."""
    cell = Cell(target.backend, "cpu" if use.stays_on_cpu else target.device, use.dtype, use.op)
    if use.stays_on_cpu and not machine.has_cells(target.backend, "cpu"):
        return
    outcome = machine.known(cell)
    if outcome is None and target.backend == TORCH.name:
        outcome = machine.why_no_tensors(cell)
    forward = OpPrediction(use._replace(needs_gradient=False), outcome)
    yield forward
    trained = cell._replace(mode=BACKWARD)
    if use.needs_gradient and outcome is not None and not forward.fails and machine.catalog.has(trained):
        yield OpPrediction(use, machine.known(trained))


def look_up(machine: TargetMachine, target: Target, uses: Iterable[OpUse]) -> list[OpPrediction]:
    return list(dict.fromkeys(one for use in uses for one in _looked_up(machine, target, use)))


def failing(ops: Iterable[OpPrediction]) -> list[OpPrediction]:
    return [one for one in ops if one.fails]


def unknown(ops: Iterable[OpPrediction]) -> list[OpPrediction]:
    return [one for one in ops if one.outcome is None]


def titles(ops: Iterable[OpPrediction]) -> list[str]:
    return list(dict.fromkeys(one.title for one in ops))


def summary(ops: Sequence[OpPrediction]) -> str:
    """``conv2d, gelu, +2 in float16 and bfloat16``."""
    return f"{some(one.name for one in ops)} in {listed(one.use.dtype for one in ops)}"


def outcomes(ops: Iterable[OpPrediction]) -> list[Outcome]:
    return list({one.outcome.cell: one.outcome for one in ops if one.outcome is not None}.values())


def left_on_cpu(ops: Iterable[OpPrediction]) -> list[OpPrediction]:
    """A runtime keeps the arithmetic on shapes there by design."""
    moved = (one for one in ops if one.outcome is not None and one.outcome.runs_as == "cpu")
    return [one for one in moved if one.use.dtype in dtypes.FLOATS]


def emulated_dtype(ops: Sequence[OpPrediction], dtype: str) -> str | None:
    """The dtype in which most of the products would really run, if that is another."""
    found = [one for one in outcomes(ops) if one.cell.dtype == dtype]
    emulated = mostly_emulated([one for one in found if one.cell.op in PRODUCTS] or found)
    return next((one.runs_as for one in emulated if one.runs_as in dtypes.KNOWN), None)


def _by_title(ops: Iterable[OpPrediction]) -> dict[str, list[OpPrediction]]:
    groups: dict[str, list[OpPrediction]] = {}
    for one in ops:
        groups.setdefault(one.title, []).append(one)
    return groups


def _places(group: Sequence[OpPrediction]) -> str:
    modules = some(one.use.place for one in group if one.use.place)
    lines = some((one.use.where[0].place for one in group if one.use.where), 2)
    return f", in {modules}{lines and f' ({lines})'}" if modules else lines and f", at {lines}"


def _located(finding: Finding, ops: Sequence[OpPrediction]) -> Finding:
    return finding._replace(
        nodes=list(dict.fromkeys(one.use.place for one in ops if one.use.place)),
        where=list(dict.fromkeys(line for one in ops for line in one.use.where)),
        evidence=[outcome.cell.id for outcome in outcomes(ops)],
    )


def _of_failures(machine: TargetMachine, title: str, ops: Sequence[OpPrediction], severity: Severity) -> Finding:
    """Ops that fail in the same words, as all do in a dtype that the device lacks, give them once."""
    causes, fixes, said = [], dict[str, list[str]](), set()
    for name, group in _by_title(ops).items():
        outcome = group[0].outcome
        assert outcome is not None
        message = "" if outcome.message in said else f": {gist(outcome.message, 160)}"
        said.add(outcome.message)
        causes.append(f"{name}{_places(group)}, {_VERBS[outcome.status]}{message}")
        fallback = outcome.fallback
        fix = f"{fallback.summary} ({proof(fallback.verified, machine.basis)})" if fallback else "no fallback is known"
        fixes.setdefault(fix, []).append(group[0].name)
    fix = "\n".join(f"For {listed(names)}: {fix}." for fix, names in fixes.items())
    heading = f"{title} would fail on {summary(ops)}"
    return _located(Finding("would-fail", severity, heading, "\n".join(causes), fix), ops)


def _of_unknown(machine: TargetMachine, title: str, ops: Sequence[OpPrediction]) -> Finding:
    heading = f"Nothing is known of {count(len(titles(ops)), 'op')} with {title}"
    cause = "\n".join(f"{name}{_places(group)}" for name, group in _by_title(ops).items())
    fix = "Run the same command there, without --for."
    if not machine.is_built_in and any(one.use.op for one in ops):
        modes = " --mode forward,backward" if any(one.use.needs_gradient for one in ops) else ""
        fix += f" A report of the whole matrix has more cells: doctor matrix{modes} --report FILE.json"
    return _located(Finding("op-unknown", Severity.WARNING, heading, cause, fix), ops)


def _of_cpu_fallbacks(title: str, ops: Sequence[OpPrediction]) -> Finding:
    heading = f"{title} would run {summary(ops)} on the CPU"
    cause = "It has no kernel for that, so the tensors are copied to the CPU and back on every run."
    fix = "Use a dtype or an op that it has kernels for, or accept the copies."
    return _located(Finding("cpu-fallback", Severity.WARNING, heading, cause, fix), ops)


def findings(
    machine: TargetMachine, by_target: Iterable[tuple[Target, Sequence[OpPrediction]]], severity: Severity
) -> list[Finding]:
    """One of each kind for a backend and device. ``severity`` is that of an op that would fail."""
    groups: dict[str, list[OpPrediction]] = {}
    for target, ops in by_target:
        groups.setdefault(title_of(target), []).extend(ops)
    found = []
    for title, ops in groups.items():
        if failed := failing(ops):
            found.append(_of_failures(machine, title, failed, severity))
        if moved := left_on_cpu(ops):
            found.append(_of_cpu_fallbacks(title, moved))
        if unknown_ops := unknown(ops):
            found.append(_of_unknown(machine, title, unknown_ops))
    return found
