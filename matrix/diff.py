"""What changed between the cells and versions of two reports."""

from typing import Any, NamedTuple

from probes.api.outcome import Status, works

WORSE, BETTER, CHANGED, MISSING, NEW = "worse", "better", "changed", "missing", "new"
_RANK = {Status.OK: 4, Status.EMULATED: 3, Status.UNVERIFIED: 1}


class Change(NamedTuple):
    """``old`` or ``new`` is None where that report lacks the cell."""

    id: str
    kind: str
    old: str | None
    new: str | None
    message: str


def _rank(cell: dict[str, Any]) -> int:
    """Emulation on the CPU does not count as working, so it is below emulation in another dtype."""
    on_cpu = cell["status"] == Status.EMULATED and not works(cell["status"], cell.get("runs_as"))
    return _RANK.get(cell["status"], 0) - on_cpu


def _change(name: str, old: dict[str, Any] | None, new: dict[str, Any] | None) -> Change | None:
    if old is None or new is None:
        kind = NEW if old is None else MISSING
    elif _rank(old) != _rank(new):
        kind = WORSE if _rank(new) < _rank(old) else BETTER
    elif (old["status"], old.get("runs_as")) != (new["status"], new.get("runs_as")):
        kind = CHANGED
    else:
        return None
    return Change(
        name, kind, old["status"] if old else None, new["status"] if new else None, (new or {}).get("message") or ""
    )


def _by_name(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {f"{cell['stack']}: {cell['id']}" if cell.get("stack") else cell["id"]: cell for cell in report["cells"]}


def changes(old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
    before, after = _by_name(old), _by_name(new)
    found = filter(None, (_change(name, before.get(name), after.get(name)) for name in {**before, **after}))
    return sorted(found, key=lambda change: (WORSE, MISSING, BETTER, CHANGED, NEW).index(change.kind))


def _versions(report: dict[str, Any]) -> dict[str, str]:
    environments = {f"{name}: ": found for name, found in report.get("stacks", {}).items()} or {
        "": report.get("environment") or {}
    }
    return {
        f"{prefix}{name}": version
        for prefix, found in environments.items()
        for name, version in {"python": found.get("python"), **found.get("packages", {})}.items()
    }


def version_changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, dict[str, str | None]]:
    before, after = _versions(old), _versions(new)
    changed = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return {name: {"old": before.get(name), "new": after.get(name)} for name in changed}
