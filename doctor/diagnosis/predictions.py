"""Hold the ops that a model or a program uses against the cells of a machine that is not here."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from doctor.report import Finding, Severity
from doctor.wording import count, gist, listed, proof, some, title_of
from matrix.target_machine import TargetMachine
from probes import dtypes
from probes.api.models import Target
from probes.api.op_uses import PRODUCTS, OpUse
from probes.api.outcome import FAILURES, Cell, Outcome, Status
from probes.backends.torch import BACKEND as TORCH
from probes.modes import BACKWARD

_VERBS = {
    Status.UNSUPPORTED: "is refused",
    Status.WRONG: "gives wrong results",
    Status.CRASHED: "crashes",
    Status.TIMEOUT: "hangs",
}


class HeldUse(NamedTuple):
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


def _held(machine: TargetMachine, target: Target, use: OpUse) -> Iterator[HeldUse]:
    """In torch, no op runs in a dtype that the device has no tensors of."""
    cell = Cell(target.backend, "cpu" if use.stays_on_cpu else target.device, use.dtype, use.op)
    if use.stays_on_cpu and not machine.has_cells(target.backend, "cpu"):
        return
    outcome = machine.known(cell)
    if outcome is None and target.backend == TORCH.name:
        outcome = machine.why_no_tensors(cell)
    forward = HeldUse(use._replace(needs_gradient=False), outcome)
    yield forward
    trained = cell._replace(mode=BACKWARD)
    if use.needs_gradient and outcome is not None and not forward.fails and machine.catalog.has(trained):
        yield HeldUse(use, machine.known(trained))


def hold(machine: TargetMachine, target: Target, uses: Iterable[OpUse]) -> list[HeldUse]:
    return list(dict.fromkeys(held for use in uses for held in _held(machine, target, use)))


def failing(held: Iterable[HeldUse]) -> list[HeldUse]:
    return [one for one in held if one.fails]


def unknown(held: Iterable[HeldUse]) -> list[HeldUse]:
    return [one for one in held if one.outcome is None]


def titles(held: Iterable[HeldUse]) -> list[str]:
    return list(dict.fromkeys(one.title for one in held))


def summary(held: Sequence[HeldUse]) -> str:
    """``conv2d, gelu, +2 in float16 and bfloat16``."""
    return f"{some(one.name for one in held)} in {listed(one.use.dtype for one in held)}"


def outcomes(held: Iterable[HeldUse]) -> list[Outcome]:
    return list({one.outcome.cell: one.outcome for one in held if one.outcome is not None}.values())


def left_on_cpu(held: Iterable[HeldUse]) -> list[HeldUse]:
    """A runtime keeps the arithmetic on shapes there by design."""
    moved = (one for one in held if one.outcome is not None and one.outcome.runs_as == "cpu")
    return [one for one in moved if one.use.dtype in dtypes.FLOATS]


def stand_in_dtype(held: Sequence[HeldUse], dtype: str) -> str | None:
    """The dtype in which most of the products would really run, if that is another."""
    found = [one for one in outcomes(held) if one.cell.dtype == dtype]
    heavy = [one for one in found if one.cell.op in PRODUCTS] or found
    others = [one.runs_as for one in heavy if one.runs_as in dtypes.KNOWN]
    return others[0] if others and 2 * len(others) >= len(heavy) else None


def _by_title(held: Iterable[HeldUse]) -> dict[str, list[HeldUse]]:
    groups: dict[str, list[HeldUse]] = {}
    for one in held:
        groups.setdefault(one.title, []).append(one)
    return groups


def _places(group: Sequence[HeldUse]) -> str:
    modules = some(one.use.place for one in group if one.use.place)
    lines = some((one.use.where[0].place for one in group if one.use.where), 2)
    return f", in {modules}{lines and f' ({lines})'}" if modules else lines and f", at {lines}"


def _located(finding: Finding, held: Sequence[HeldUse]) -> Finding:
    return finding._replace(
        nodes=list(dict.fromkeys(one.use.place for one in held if one.use.place)),
        where=list(dict.fromkeys(line for one in held for line in one.use.where)),
        evidence=[outcome.cell.id for outcome in outcomes(held)],
    )


def _of_failures(machine: TargetMachine, title: str, held: Sequence[HeldUse], severity: Severity) -> Finding:
    """Ops that fail in the same words, as all do in a dtype that the device lacks, give them once."""
    causes, fixes, said = [], dict[str, list[str]](), set()
    for name, group in _by_title(held).items():
        outcome = group[0].outcome
        assert outcome is not None
        message = "" if outcome.message in said else f": {gist(outcome.message, 160)}"
        said.add(outcome.message)
        causes.append(f"{name}{_places(group)}, {_VERBS[outcome.status]}{message}")
        fallback = outcome.fallback
        fix = f"{fallback.summary} ({proof(fallback.verified, machine.basis)})" if fallback else "no fallback is known"
        fixes.setdefault(fix, []).append(group[0].name)
    fix = "\n".join(f"For {listed(names)}: {fix}." for fix, names in fixes.items())
    heading = f"{title} would fail on {summary(held)}"
    return _located(Finding("would-fail", severity, heading, "\n".join(causes), fix), held)


def _of_unknown(machine: TargetMachine, title: str, held: Sequence[HeldUse]) -> Finding:
    heading = f"Nothing is known of {count(len(titles(held)), 'op')} with {title}"
    cause = "\n".join(f"{name}{_places(group)}" for name, group in _by_title(held).items())
    fix = "Run `doctor check` there."
    if not machine.is_built_in and any(one.use.op for one in held):
        modes = " --mode forward,backward" if any(one.use.needs_gradient for one in held) else ""
        fix += f" A report of the whole matrix has more cells: doctor matrix{modes} --report FILE.json"
    return _located(Finding("op-unknown", Severity.WARNING, heading, cause, fix), held)


def _of_cpu_fallbacks(title: str, held: Sequence[HeldUse]) -> Finding:
    heading = f"{title} would run {summary(held)} on the CPU"
    cause = "It has no kernel for that, so the tensors are copied to the CPU and back on every run."
    fix = "Use a dtype or an op that it has kernels for, or accept the copies."
    return _located(Finding("cpu-fallback", Severity.WARNING, heading, cause, fix), held)


def findings(
    machine: TargetMachine, by_target: Iterable[tuple[Target, Sequence[HeldUse]]], severity: Severity
) -> list[Finding]:
    """One of each kind for a backend and device. ``severity`` is that of an op that would fail."""
    groups: dict[str, list[HeldUse]] = {}
    for target, held in by_target:
        groups.setdefault(title_of(target), []).extend(held)
    found = []
    for title, held in groups.items():
        if failed := failing(held):
            found.append(_of_failures(machine, title, failed, severity))
        if moved := left_on_cpu(held):
            found.append(_of_cpu_fallbacks(title, moved))
        if unheld := unknown(held):
            found.append(_of_unknown(machine, title, unheld))
    return found
