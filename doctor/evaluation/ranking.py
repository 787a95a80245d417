"""Choose the backend, device and precision to use: the cells admit paths, and a timing ranks them."""

from collections.abc import Sequence

from doctor.report import Path
from doctor.wording import gist, place, some
from matrix.cell_source import CellSource
from matrix.jobs import Call, Job
from matrix.selection import CORE_DTYPES, HEAVY_OPS
from matrix.session import Session
from probes.api.jobs import Reply
from probes.api.models import Target
from probes.api.outcome import Outcome, Status, works
from probes.backends import BACKENDS
from probes.dtypes import HALVES
from probes.runtime import cells as matrix_jobs

#: A 16-bit path gives up precision, so it must be this much faster than float32 to be chosen.
WORTH_A_NARROWER_DTYPE = 1.15
HOPELESSLY_SLOWER = 5
_WORTH_ANOTHER_PATH = 1.15
#: The test models, and what each stands for.
_WORKLOADS = {"transformer": "transformers", "convolutional": "convolutional nets"}


def describe(path: Path) -> str:
    return f"{BACKENDS[path.backend].title} on {place(path.device)} in {path.dtype}"


def _by_cells(key: tuple[str, str, str], cells: Sequence[Outcome], native: bool) -> Path:
    statuses = {outcome.status for outcome in cells}
    if statuses == {Status.UNAVAILABLE}:
        return Path(*key, Status.UNAVAILABLE, gist(cells[0].message, 100))
    failed = [outcome for outcome in cells if not outcome.works(native) and outcome.status != Status.UNVERIFIED]
    if failed:
        others = f", +{len(failed) - 1}" if failed[1:] else ""
        return Path(*key, Status.SKIPPED, f"{failed[0].cell.id}: {failed[0].status}{others}")
    if Status.UNVERIFIED in statuses:
        return Path(*key, Status.UNVERIFIED, "converts, and cannot be run here")
    emulated = [outcome for outcome in cells if outcome.status == Status.EMULATED and outcome.runs_as != "tfloat32"]
    if emulated:
        what = "" if 2 * len(emulated) >= len(cells) else f"{some(outcome.cell.op for outcome in emulated)} "
        reason, heavy = f"runs {what}in {emulated[0].runs_as}", [one for one in cells if one.cell.op in HEAVY_OPS]
        if what and heavy and not any(outcome in emulated for outcome in heavy):
            return Path(*key, Status.OK, reason)
        return Path(*key, Status.EMULATED, reason, emulated[0].runs_as)
    return Path(*key, Status.OK)


def admitted(source: CellSource, outcomes: Sequence[Outcome], ops_were_chosen: bool, native: bool) -> list[Path]:
    """Each path as its cells judge it: the user's ops if any were chosen, else the essential ones."""
    groups: dict[tuple[str, str, str], list[Outcome]] = {}
    for outcome in outcomes:
        op = outcome.cell.op
        if not source.catalog.is_scenario(op) and (ops_were_chosen or op in source.catalog.essential):
            groups.setdefault(outcome.cell[:3], []).append(outcome)
    return [_by_cells(key, cells, native) for key, cells in groups.items()]


def tier(path: Path) -> int:
    """Only the best tier competes. Quantizing is last: its accuracy depends on the model and its data."""
    if path.dtype not in CORE_DTYPES:
        return 2
    # An accelerator that widens a few ops is still worth timing.
    return int(path.status == Status.EMULATED and path.device == "cpu")


def usable(path: Path, native: bool = False) -> bool:
    return works(path.status, path.runs_as, native)


def _time_workload(session: Session, target: Target, name: str, rows: int = 1) -> Reply[float]:
    """One at a time, so that no other worker competes for the cores."""
    key = f"workload {name} {target.backend}/{target.device}/{target.dtype} {rows}"
    return session.run_one_cached(key, Job(target.backend, Call(matrix_jobs.time_workload, target, name, rows)))


def hopeless_slowdown(session: Session, target: Target) -> float | None:
    """For 16 bits on a CPU: how many times float32's time the small test model takes, if that is hopeless."""
    if target.dtype not in HALVES or target.device != "cpu":
        return None
    narrow, full = (_time_workload(session, one, "small").value for one in (target, target._replace(dtype="float32")))
    return narrow / full if narrow and full and narrow > HOPELESSLY_SLOWER * full else None


def _timed(session: Session, path: Path, rows: int) -> Path:
    target, times = Target(path.backend, path.device, path.dtype), {}
    for name in _WORKLOADS:
        if error := (reply := _time_workload(session, target, name, rows)).error:
            return path._replace(status=error.status, reason=f"fails on the test workload: {gist(error.message, 100)}")
        times[name] = reply.result()
    return path._replace(milliseconds=sum(times.values()), measured={"workloads_ms": times})


def with_timings(session: Session, paths: Sequence[Path]) -> list[Path]:
    """A dtype that is hopeless beside its own backend's float32 is spared the large models."""
    # On a single row, an accelerator would show mostly what its launches and copies cost.
    rows = 8 if any(usable(path) and path.device != "cpu" for path in paths) else 1
    in_float32 = {path[:2] for path in paths if usable(path) and path.dtype == "float32"}

    def timed(path: Path) -> Path:
        slower = path[:2] in in_float32 and hopeless_slowdown(session, Target(*path[:3]))
        return path._replace(reason=f"{slower:.0f}x slower than in float32") if slower else _timed(session, path, rows)

    for level in (0, 1):
        paths = [timed(path) if usable(path) and tier(path) == level else path for path in paths]
        if any(path.milliseconds for path in paths):
            break
    return list(paths)


def exceptions(paths: Sequence[Path], winner: Path) -> list[str]:
    """For each kind of model on which another path is clearly faster than the winner: what to use there."""
    timed, found = [path for path in paths if path.milliseconds and tier(path) == tier(winner)], []
    for name, kind in _WORKLOADS.items() if winner.milliseconds else ():
        times = [path._replace(milliseconds=(path.measured or {})["workloads_ms"][name]) for path in (winner, *timed)]
        if _WORTH_ANOTHER_PATH * _cost(best := min(times, key=_cost))[1] < _cost(times[0])[1]:
            found.append(f"for {kind}, {describe(best)}")
    return found


def _cost(path: Path) -> tuple[int, float]:
    return tier(path), (path.milliseconds or float("inf")) * (1 if path.dtype == "float32" else WORTH_A_NARROWER_DTYPE)


def _why_it_lost(path: Path, winner: Path) -> str:
    if tier(path) > tier(winner):
        return path.reason or ("accuracy depends on your model" if path.dtype == "int8" else "works, and was not timed")
    if not (path.milliseconds and winner.milliseconds):
        return path.reason or "works too"
    ratio = path.milliseconds / winner.milliseconds
    return f"{ratio:.1f}x slower" if ratio >= 1.05 else "about as fast"


def choose(
    paths: Sequence[Path], backends_asked: Sequence[str], native: bool = False
) -> tuple[list[Path], Path | None]:
    """The paths with the reason why each lost, and the winner. One that cannot be run wins only if asked for."""
    winner = min((path for path in paths if usable(path, native)), key=_cost, default=None)
    if winner is None:
        unverified = (path for path in paths if path.status == Status.UNVERIFIED and path.backend in backends_asked)
        return list(paths), next(unverified, None)
    explained = [
        path._replace(reason=_why_it_lost(path, winner)) if usable(path, native) and path is not winner else path
        for path in paths
    ]
    return explained, winner
