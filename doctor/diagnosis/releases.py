"""What the atlas says of cells that fail: the release that has them, or that none has."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from doctor.report import Finding
from doctor.wording import listed, pip, some
from matrix import atlas
from matrix.environment import Environment
from probes.api.outcome import Cell, Status
from probes.backends import BACKENDS

#: The backend whose releases the atlas knows ONNX versions for.
ONNX_RUNTIME = "onnxruntime"


class Advice(NamedTuple):
    text: str = ""
    #: The release to upgrade to, if one helps.
    release: str = ""


def _names(cells: Sequence[Cell]) -> str:
    """``float16 conv2d, matmul, +5``."""
    dtypes, ops = dict.fromkeys(cell.dtype for cell in cells), dict.fromkeys(cell.op for cell in cells)
    if len(dtypes) * len(ops) == len(cells) and len(dtypes) <= 3:
        return f"{listed(dtypes)} {some(ops, 2)}"
    return some((f"{cell.dtype} {cell.op}" for cell in cells), 2)


def _gain(history: atlas.History, version: str) -> str | None:
    """The release from which the cell works, if that is an upgrade from this version, which may be unknown."""
    since, first = history.since, next(iter(history.statuses))
    if since == first:
        return since if version and atlas.parse_version(version)[:2] < atlas.parse_version(first)[:2] else None
    return since if since and atlas.parse_version(version) < atlas.parse_version(since) else None


def _works(cells: Sequence[Cell], release: str) -> str:
    native = any(atlas.shipped().history(cell).statuses[release] == Status.OK for cell in cells)
    verb = "works" if len(cells) == 1 else "work"
    how = "" if native else ", in another dtype,"
    return f"{_names(cells)} {verb} on the CPU{how} from {BACKENDS[cells[0].backend].title} {release}"


def _span(backend: str) -> str:
    names = list(atlas.shipped().releases(backend))
    return f"{BACKENDS[backend].title} {names[0]} to {names[-1]}"


def advise(cells: Sequence[Cell], version: str = "") -> Advice:
    """For cells of one backend that fail in this version, which may be unknown."""
    known = {cell: history for cell in cells if (history := atlas.shipped().history(cell)).statuses}
    gains: dict[str, list[Cell]] = {}
    for cell, history in known.items():
        if release := _gain(history, version):
            gains.setdefault(release, []).append(cell)
    sentences = [_works(gained, release) for release, gained in list(gains.items())[:2]]
    newest = max(gains, key=atlas.parse_version, default="")
    if rest := [cell for gained in list(gains.values())[2:] for cell in gained]:
        sentences.append(f"{newest} also has {_names(rest)}")
    sentences = [f"{'; '.join(sentences)}."] if sentences else []
    if lost := [cell for cell, history in known.items() if history.working and not history.since]:
        sentences.append(f"{_names(lost[:1])} last worked in {known[lost[0]].working[-1]}.")
    if never := [cell for cell, history in known.items() if not history.working]:
        what = "it" if len(cells) == 1 else _names(never)
        sentences.append(f"No release that was measured has {what} ({_span(never[0].backend)}).")
    return Advice(" ".join(sentences), newest)


def for_format(kind: str, number: int) -> Advice:
    """For an ONNX model whose ``ir`` version or ``opset`` is too new for ONNX Runtime."""
    what = f"{'IR version' if kind == 'ir' else kind} {number}"
    if release := atlas.shipped().first_with(ONNX_RUNTIME, kind, number):
        return Advice(f"{what} loads from ONNX Runtime {release}.", release)
    return Advice(f"No release that was measured loads {what} ({_span(ONNX_RUNTIME)}).")


def _upgrade(backend: str, release: str, installed: Collection[str] = ()) -> str:
    """pip's arguments. They keep to the build that is installed, such as onnxruntime-gpu."""
    names = BACKENDS[backend].distributions
    name = next((name for name in reversed(names) if name in installed), names[0])
    return f'install --upgrade "{name}>={release}"'


def added(finding: Finding, advice: Advice, backend: str, stack: Environment | Collection[str] = ()) -> Finding:
    """``stack`` is the environment that was examined, or the packages that another one is known to have."""
    command = ""
    if advice.release and "pip install" not in finding.command:  # a reinstall brings a current release already
        arguments = _upgrade(backend, advice.release, stack.stack.packages if isinstance(stack, Environment) else stack)
        command = pip(stack, arguments) if isinstance(stack, Environment) else f"python -m pip {arguments}"
    if not command:
        parts = (advice.text, finding.fix) if finding.fix.endswith(":") else (finding.fix, advice.text)
        return finding._replace(fix=" ".join(parts).strip())
    return finding._replace(
        fix=f"Upgrade: {advice.text}\nWithout that: {finding.fix}", command=f"{command}\n{finding.command}".strip()
    )
