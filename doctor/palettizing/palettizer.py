"""From a converted model to the result: choose a recipe, deliver it, and say what was and was not measured."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from doctor.checking import faults
from doctor.optimizing.goal import Gate
from doctor.optimizing.job import Result
from doctor.optimizing.track import Failed
from doctor.palettizing import proof, samples
from doctor.palettizing.conversion import Converted
from doctor.palettizing.search import Point, Search
from doctor.report import ERROR, WARNING, Finding, Path
from doctor.wording import gist, size
from probes.backends.coreml import targets
from probes.models import PERFECT
from probes.outcome import SKIPPED, UNSUPPORTED, UNVERIFIED, WRONG

RECIPE, SENSITIVITY = "recipe.json", "sensitivity.json"
_REPEATED_CALLS = 4
_MARGINS_DB = (0, 1, 3)
_NOT_RUN = "not run here"


def path_of(dtype: str, status: str, reason: str, variant: str = "", **measured: Any) -> Path:
    return Path("coreml", "cpu", dtype, status, reason, variant=variant, measured=measured or None)


class Palettizer:
    def __init__(self, converted: Converted, target: int, runs: bool) -> None:
        """``runs`` is true on a Mac that is new enough for the target."""
        self._converted, self._job, self._target, self._runs = converted, converted.job, target, runs
        goal = self._goal = converted.job.goal
        self._gate = goal.gate if goal.fidelity is not None or not goal.bits else None
        self._searches = bool(goal.bits or goal.fidelity is not None)
        floor = converted.track.judge(proof.original(converted), converted.track.verification[:_REPEATED_CALLS])
        converted.track.close(proof.original(converted))
        self._floor_db = round(floor.snr_db, 1)
        self._told: dict[str, Any] = {"target": f"iOS{target}", "noise_floor_db": self._floor_db}

    def _notes(self, weights_db: float | None) -> Iterator[str]:
        if not self._runs:
            what = f"Not measured: the weights' error ({self._converted.unmeasured}),"
            if weights_db is not None:
                what = "Measured: the error of the stored weights, by replaying the package in float32. Not measured:"
            yield f"{what} Core ML's own arithmetic and speed. On a Mac, `doctor check` of the folder runs it."
        elif weights_db is not None:
            yield f"Run on Core ML, on the CPU. The stored weights alone give {weights_db} dB."
        yield f"It needs {targets.title(self._target)} or later. {samples.FOLDER}/ holds a few of the inputs."
        if self._goal.bits and 2 < self._goal.bits < 4 and self._target < targets.THREE_BITS:
            yield f"Palettes of 3 bits need {targets.title(targets.THREE_BITS)}, so the recipe has none."

    def _result(self, verdict: str, paths: Sequence[Path], findings: Sequence[Finding], notes: Sequence[str]) -> Result:
        floor = "no difference" if self._floor_db >= PERFECT else f"{self._floor_db} dB"
        notes = [*notes, *self._converted.notes, f"Noise floor, the original against itself: {floor}."]
        return Result(verdict, paths, None, findings, notes=notes, repairs=list(self._converted.workarounds.items()))

    def _row(self, search: Search, point: Point, status: str, reason: str, **measured: Any) -> Path:
        kind = "" if point is search.whole else f"{'uniform' if point.is_uniform else 'mixed'}-{point.bits:.3g}-bit"
        figures = {"bits": round(point.bits, 3), "size_bytes": point.size, "speedup": None, **measured}
        path = path_of(self._converted.dtype, status, reason, kind, **figures)
        return path._replace(snr_db=round(point.fidelity.snr_db, 1))

    def _rival(self, search: Search, point: Point, **measured: Any) -> Path:
        if self._gate and (miss := self._gate.miss(point.fidelity)):
            return self._row(search, point, WRONG, miss, **measured)
        over = self._goal.bits and point.bits > self._goal.bits
        reason = "over the budget" if over else "less faithful" if self._goal.bits else "larger"
        return self._row(search, point, SKIPPED, reason, **measured)

    def _rivals(self, search: Search, points: Sequence[Point], shown: Sequence[Path]) -> list[Path]:
        rows = {row.id: row for row in (self._rival(search, point) for point in (*points, search.whole))}
        return [row for name, row in rows.items() if name not in {path.id for path in shown}]

    def _draft(self, search: Search, point: Point, curves: Sequence[dict[str, Any]]) -> proof.Draft:
        recipe = {layer.name: bits for layer, bits in zip(search.ledger.layers, point.recipe, strict=True)}
        recipes = [*curves, point.to_json("chosen")] if curves else []
        path = self._row(search, point, UNVERIFIED, _NOT_RUN, **self._told, recipe=recipe, recipes=recipes)
        package, promises = proof.palettized(self._converted, search.ledger, point.recipe)
        beside = {RECIPE: recipe, **({SENSITIVITY: search.sensitivity()} if curves else {})}
        return proof.Draft(package, path, promises, beside)

    def _delivered(self, draft: proof.Draft) -> Path:
        return proof.deliver(self._converted, draft, self._gate, self._runs)

    def _success(self, path: Path, others: Sequence[Path], findings: Sequence[Finding], notes: Sequence[str]) -> Result:
        measured = path.measured or {}
        bits = f"{measured['bits']:.3g} bits a weight" if path.variant else path.dtype
        verdict = f"takes {size(measured['size_bytes'])} as a Core ML package in {bits}"
        verdict += f", at {path.snr_db} dB" if path.snr_db not in (None, PERFECT) else ""
        verdict += f" and {measured['speedup']:.2f}x the speed" if self._runs else ", unverified"
        notes = [*self._notes(measured.get("weights_snr_db")), *notes]
        return self._result(verdict, [path, *others], findings, notes)._replace(chosen=path)

    def _unmeasured(self) -> Result:
        """A gate that was only implied is left to the Mac."""
        if not self._searches:
            path = path_of(self._converted.dtype, UNVERIFIED, _NOT_RUN, **self._told)
            return self._success(self._delivered(proof.Draft(self._converted.package, path, {}, {})), [], [], [])
        path = path_of(self._converted.dtype, UNSUPPORTED, self._converted.unmeasured)
        fix = "Without --bits and --fidelity it is converted as it is."
        finding = Finding("cannot-replay", ERROR, "The package cannot be replayed in torch", path.reason, fix)
        return self._result("converts for Core ML, but no recipe can be measured", [path], [finding], [])

    def _unmet(self, search: Search, best: Point, gate: Gate, curves: Sequence[dict[str, Any]]) -> Result:
        """Show what each of the two wishes would cost the other."""
        budget, where, fix = self._goal.bits, f"in {self._converted.dtype}", "Ask for less with --fidelity"
        paths, verdict = [self._rival(search, best, recipes=curves)], ""
        if budget and curves:
            reaching, where = search.reaching(gate)[:1], f"within {budget:g} bits"
            paths += self._rivals(search, [*reaching, search.uniform(budget)], paths)
            for point in reaching:
                verdict = f": that takes {math.ceil(100 * point.bits) / 100:g}"
                fix += f", or allow --bits {math.ceil(100 * point.bits) / 100:g}"
        cause = f"The best has {best.fidelity.snr_db:.1f} dB: {gate.miss(best.fidelity)}."
        finding = Finding("fidelity-out-of-reach", ERROR, f"No recipe passes {where}", cause, f"{fix}.")
        return self._result(f"cannot pass at {gate.snr_db:g} dB {where}{verdict}", paths, [finding], [])

    def _wanted(self, search: Search) -> list[Point]:
        """From the best. On a Mac, Core ML's own arithmetic may leave the smallest just short of the gate."""
        budget, gate = self._goal.bits or math.inf, self._gate
        if not (self._searches and search.ledger.palettes):
            return [search.whole]
        best = search.within(budget)
        if not gate or gate.miss(search.whole.fidelity):
            return [best]
        if self._goal.bits and self._goal.aim != "size" and not gate.miss(best.fidelity):
            return [best]
        fitting = [point for point in search.reaching(gate) if point.bits <= budget]
        firsts = (
            next((point for point in fitting if point.fidelity.snr_db >= gate.snr_db + margin), None)
            for margin in _MARGINS_DB
        )
        return list(dict.fromkeys(filter(None, firsts))) or [best]

    def _warnings(self, search: Search, path: Path) -> list[Finding]:
        met = [(faults.Fault("float16-overflow", label=label), path.id) for label in search.overflows]
        found = [one._replace(fix="Convert it with --dtype float32.") for one in faults.fold(met, WARNING)]
        if path.snr_db is not None and not self._gate and path.snr_db < 10:
            cause = "A budget of bits sets no fidelity gate, and at this level the results are largely noise."
            title, fix = f"The result has only {path.snr_db} dB", "Allow more bits, or name a level with --fidelity."
            found.append(Finding("low-fidelity", WARNING, title, cause, fix))
        return found

    def run(self) -> Result:
        if not self._converted.fidelity:
            return self._unmeasured()
        search = Search(self._converted, self._target)
        wanted = self._wanted(search)
        curves = search.curves() if search.has_begun else []
        if self._gate and self._gate.miss(wanted[0].fidelity):
            return self._unmet(search, wanted[0], self._gate, curves)
        failed = []
        for point in wanted:
            try:
                path = self._delivered(self._draft(search, point, curves))
            except Failed as failure:
                failed.append(self._row(search, point, failure.status, gist(str(failure), 160)))
                continue
            even = [search.uniform(self._goal.bits or point.bits)] if curves else []
            others = [*failed, *self._rivals(search, even, [path, *failed])]
            return self._success(path, others, self._warnings(search, path), [search.note()] if curves else [])
        return self._result(f"has no Core ML package that passes: {failed[0].reason}", failed, [], [])
