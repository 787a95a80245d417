"""What changed between the cells, the paths, the models and the versions of two reports."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from probes.api.outcome import FAILURES, Status, works
from probes.backends import BACKENDS

WORSE, BETTER, CHANGED, MISSING, NEW = "worse", "better", "changed", "missing", "new"
CELL, PATH, MODEL = "cell", "path", "model"
_RANK = {Status.OK: 4, Status.EMULATED: 3, Status.UNVERIFIED: 1}
#: The error has doubled. Above the cap it is float32's rounding, which differs from one CPU to the next.
_FEWER_DB, _CAP_DB = 6.0, 60.0
_METRIC_DROP, _LARGER = 0.01, 1.1
#: For a time that was held against another in its run, and for a bare one, which other programs may have spoilt.
_SLOWER, _SLOWER_BY_THE_CLOCK, _LEAST_MILLISECONDS = 2.0, 3.0, 0.5
#: A metric without labels does not say so in a report, and nor does any in one from before 0.5.0.
_LOWER_IS_BETTER = ("kl_divergence", "word_error_rate", "changed_predictions", "changed_words")
Item = dict[str, Any]
Versions = dict[str, dict[str, str | None]]


class Change(NamedTuple):
    """``old`` or ``new`` is None where that report lacks the item. For a figure, they are its two values."""

    id: str
    kind: str
    old: str | None
    new: str | None
    message: str
    subject: str = CELL
    #: Of the packages that it depends on, if it got worse or went.
    versions: Versions = {}  # noqa: RUF012

    @property
    def fails(self) -> bool:
        """Left out is not passed: what the baseline counted on must be in the new report."""
        return self.kind == WORSE or (self.kind == MISSING and self.old in _RANK)


def _rank(item: Item) -> int:
    """Emulation on the CPU does not count as working, so it is below emulation in another dtype."""
    on_cpu = item["status"] == Status.EMULATED and not works(item["status"], item.get("runs_as"))
    return _RANK.get(item["status"], 0) - on_cpu


def _in_status(name: str, subject: str, old: Item | None, new: Item | None) -> Iterator[Change]:
    if old is None or new is None:
        kind = NEW if old is None else MISSING
    elif _rank(old) != _rank(new):
        kind = WORSE if _rank(new) < _rank(old) else BETTER
    elif (old["status"], old.get("runs_as")) != (new["status"], new.get("runs_as")):
        kind = CHANGED
    else:
        return
    message = (new or {}).get("message") or (new or {}).get("reason") or ""
    yield Change(name, kind, old["status"] if old else None, new["status"] if new else None, message, subject)


def _figures(old: Item, new: Item, has_like_times: bool) -> Iterator[tuple[str, float, float, float]]:
    """Each figure's form, its two values, and its loss, which counts above 1 and as a gain below -1."""

    def slowdown(ratio: float, limit: float) -> float:
        return (ratio - 1) / (limit - 1) if ratio > 1 else (1 - 1 / ratio) / (limit - 1)

    both = {key: (old[key], new[key]) for key in old if old[key] is not None and new.get(key) is not None}
    if decibels := both.get("snr_db"):
        yield "{:g} dB", decibels[0], decibels[1], (min(decibels[0], _CAP_DB) - min(decibels[1], _CAP_DB)) / _FEWER_DB
    for name in old.get("metrics", {}).keys() & new.get("metrics", {}):
        before, after = old["metrics"][name]["result"], new["metrics"][name]["result"]
        is_loss = name in _LOWER_IS_BETTER or new["metrics"][name].get("lower_is_better")
        form = name.replace("{", "{{").replace("}", "}}") + " {:.3f}"
        yield form, before, after, (after - before if is_loss else before - after) / _METRIC_DROP
    if all(sizes := both.get("size_bytes", (0, 0))):
        yield "{:,} bytes", sizes[0], sizes[1], slowdown(sizes[1] / sizes[0], _LARGER)
    if times := both.get("relative_time"):
        if times[0]["workload"] == times[1]["workload"]:
            before, after = times[0]["ratio"], times[1]["ratio"]
            yield "{:.3g}x the workload's time", before, after, slowdown(after / before, _SLOWER)
        return
    if all(gains := both.get("speedup", (0, 0))):
        yield "a speed-up of {:.2f}x", gains[0], gains[1], slowdown(gains[0] / gains[1], _SLOWER)
    before, after = both.get("milliseconds", (0, 0))
    if has_like_times and min(before, after) and abs(after - before) > _LEAST_MILLISECONDS:
        yield "{:.3g} ms", before, after, slowdown(after / before, _SLOWER_BY_THE_CLOCK)


def _in_figures(name: str, old: Item, new: Item, has_like_times: bool) -> Iterator[Change]:
    for form, before, after, loss in _figures(old, new, has_like_times) if _rank(old) and _rank(new) else ():
        if abs(loss) > 1:
            yield Change(name, WORSE if loss > 0 else BETTER, form.format(before), form.format(after), "", PATH)


def _named(items: list[Item], key: str = "id") -> dict[str, Item]:
    return {f"{item['stack']}: {item[key]}" if item.get("stack") else item[key]: item for item in items}


def _models(report: Item) -> dict[str, Item]:
    """A command on one model is that model's verdict."""
    own = [{**report, "name": "the model"}] if report.get("model") else []
    models = report.get("models") or own
    rows = [{**one, "status": Status.OK if one["ok"] else "failed", "message": one["verdict"]} for one in models]
    return _named(rows, "name")


def _paths(report: Item) -> dict[str, Item]:
    """``optimize`` may choose another path, and skip any that cannot win, so its result is compared as such."""
    if report.get("command") != "optimize":
        return _named(report.get("paths", []))
    results = report.get("components") or ({"": report["chosen"]} if report.get("chosen") else {})
    chosen = {f"{name}:the result".lstrip(":"): path for name, path in results.items()}
    return {**_named(report.get("paths", [])), **chosen}


def _items(report: Item) -> dict[str, dict[str, Item]]:
    return {MODEL: _models(report), PATH: _paths(report), CELL: _named(report["cells"])}


def in_common(old: Item, new: Item) -> dict[str, int]:
    """How many of each kind both reports have."""
    before, after = _items(old), _items(new)
    return {subject: len(before[subject].keys() & after[subject]) for subject in before}


def versions_of(environment: Item) -> dict[str, str]:
    return {"python": environment.get("python", ""), **environment.get("packages", {})}


def changed_versions(before: Mapping[str, str], after: Mapping[str, str]) -> Versions:
    changed = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return {name: {"old": before.get(name), "new": after.get(name)} for name in changed}


def _environments(report: Item) -> dict[str, Item]:
    return dict(report.get("stacks") or {"": report.get("environment") or {}})


def version_changes(old: Item, new: Item) -> Versions:
    before, after = (
        {
            f"{stack}: {name}" if stack else name: version
            for stack, environment in _environments(report).items()
            for name, version in versions_of(environment).items()
        }
        for report in (old, new)
    )
    return changed_versions(before, after)


def in_words(versions: Versions) -> str:
    return ", ".join(
        f"{name} {pair['old'] or 'absent'} -> {pair['new'] or 'absent'}" for name, pair in versions.items()
    )


def _to_blame(item: Item, versions: Versions) -> Versions:
    """Those of its own stack, without the other backends."""
    own, stack = BACKENDS.get(item.get("backend", "")), f"{item['stack']}: " if item.get("stack") else ""
    others = [one for one in BACKENDS.values() if own and one.name not in (own.name, *own.needs, "torch")]
    unrelated = {name for one in others for name in one.distributions}
    named = {name.removeprefix(stack): pair for name, pair in versions.items() if name.startswith(stack)}
    return {name: pair for name, pair in named.items() if name not in unrelated}


def _is_passed_over(change: Change, new: Item) -> bool:
    """A path that ``optimize`` did not build this time, or whose figures are of a search that stopped elsewhere."""
    is_candidate = new.get("command") == "optimize" and change.subject == PATH and not change.id.endswith("the result")
    return is_candidate and change.new not in FAILURES


def changes(old: Item, new: Item) -> list[Change]:
    versions, found, after_by_subject = version_changes(old, new), [], _items(new)
    cpus = [{name: one.get("cpu") for name, one in _environments(report).items()} for report in (old, new)]
    # An overview's workloads are larger where an accelerator competes.
    has_like_times = cpus[0] == cpus[1] and new.get("command") != "doctor"
    for subject, before in _items(old).items():
        for name, item in {**before, **after_by_subject[subject]}.items():
            own = list(_in_status(name, subject, before.get(name), after_by_subject[subject].get(name)))
            if subject == PATH and name in before and name in after_by_subject[subject]:
                own += _in_figures(name, before[name], after_by_subject[subject][name], has_like_times)
            own = [change for change in own if not _is_passed_over(change, new)]
            found += [one._replace(versions=_to_blame(item, versions)) if one.fails else one for one in own]
    return sorted(found, key=lambda change: (WORSE, MISSING, BETTER, CHANGED, NEW).index(change.kind))
