"""From a converted model to the result: choose its palettes, write it, and say what was and was not measured."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from doctor.evaluation.benchmark import BenchmarkError, benchmark
from doctor.evaluation.criteria import NOISE_DB, Gate
from doctor.evaluation.evaluation import Candidate, Evaluation, path_for, size_of
from doctor.evaluation.output import write_json
from doctor.evaluation.results import ModelResult
from doctor.report import Finding, Path, Severity
from doctor.strategies.goal import Problem
from doctor.strategies.palettes.search import PaletteSearch, Point
from doctor.wording import gist, size
from probes.api.backend import path_of
from probes.api.errors import BackendError
from probes.api.models import Quantization
from probes.api.outcome import Status
from probes.api.trials import PERFECT
from probes.backends.coreml import targets
from probes.backends.coreml.recipes import Palettize

_MARGINS_DB = (0, 1, 3)
_ROUNDS = 7


class Palettizer:
    def __init__(self, problem: Problem, converted: Evaluation, oldest_os: int) -> None:
        self._problem, self._evaluator = problem, problem.evaluator
        self._converted, self._oldest_os = converted, oldest_os
        self._goal, self._gate = problem.goal, problem.goal.gate
        self._floor_db = round(self._evaluator.reference.noise_floor(), 1)

    def _result(
        self, verdict: str, paths: Sequence[Path], findings: Sequence[Finding], notes: Sequence[str] = ()
    ) -> ModelResult:
        floor = "no difference" if self._floor_db >= PERFECT else f"{self._floor_db} dB"
        note = f"Noise floor, the original against itself: {floor}."
        return ModelResult(verdict, paths, None, findings, notes=[*notes, note])

    def _row(self, point: Point, status: Status, reason: str, **measured: Any) -> Path:
        variant = "" if point.is_whole else f"{point.kind}-{point.bits:.3g}-bit"
        figures = {"bits": round(point.bits, 3), "size_bytes": point.size, "speedup": None, **measured}
        path = path_for(self._converted.target, status, reason)
        return path._replace(variant=variant, snr_db=round(point.fidelity.snr_db, 1), measured=figures)

    def _rival(self, point: Point, **measured: Any) -> Path:
        if self._gate and (miss := self._gate.miss(point.fidelity)):
            return self._row(point, Status.WRONG, miss, **measured)
        if not self._goal.bits:
            return self._row(point, Status.SKIPPED, "larger", **measured)
        reason = "over the budget" if point.bits > self._goal.bits else "less faithful"
        return self._row(point, Status.SKIPPED, reason, **measured)

    def _rivals(self, points: Sequence[Point], shown: Sequence[Path]) -> list[Path]:
        rows = {row.id: row for row in map(self._rival, points)}
        return [row for name, row in rows.items() if name not in {path.id for path in shown}]

    def _published(self, candidate: Candidate, promised_db: float | None) -> Evaluation:
        """With no gate, it is held to what its weights promise. Where Core ML runs it, it is timed too."""
        evaluator = self._evaluator
        criteria = replace(evaluator.criteria, promised_db=None if self._gate else promised_db)
        self._problem.say("writing the package, and verifying it from its folder")
        evaluation = evaluator.evaluate(candidate, criteria)
        if not (evaluation.is_right and self._problem.output.publish(evaluation, criteria)):
            return evaluation
        assert evaluation.model and evaluation.run and evaluator.reference.run
        evaluation.size = size_of(path_of(evaluation.model.spec))
        if evaluation.status is not Status.UNVERIFIED:
            configs = [evaluator.reference.run.config, evaluation.run.config]
            try:
                evaluation.timing = benchmark(evaluator.session, configs, evaluator.dataset.timed, _ROUNDS)[1]
            except BenchmarkError as failure:
                evaluation.fail(failure.error.status, remark=gist(failure.error.message, 160))
        return evaluation

    def _notes(self, result: Evaluation, point: Point | None) -> Iterator[str]:
        if result.status is Status.UNVERIFIED:
            what = f"Not measured: the weights' error ({self._converted.remark}),"
            if point:
                what = "Measured: the error of the stored weights, by replaying the package in float32. Not measured:"
            yield f"{what} Core ML's own arithmetic and speed. On a Mac, `doctor check` of the folder runs it."
        elif point:
            yield f"Run on Core ML, on the CPU. The stored weights alone give {point.fidelity.snr_db:.1f} dB."
        yield f"It needs {targets.title(self._oldest_os)} or later."
        if self._goal.bits and 2 < self._goal.bits < 4 and self._oldest_os < targets.THREE_BITS:
            yield f"Palettes of 3 bits need {targets.title(targets.THREE_BITS)}, so the recipe has none."

    def _success(self, result: Evaluation, point: Point | None, measured: dict[str, Any]) -> ModelResult:
        path = result.measured_path()._replace(reason="" if result.timing else "not run here")
        about = {"target": f"iOS{self._oldest_os}", "noise_floor_db": self._floor_db}
        measured = {**about, **measured, **(path.measured or {})}
        path = path._replace(variant=self._row(point, path.status, "").variant if point else "", measured=measured)
        self._problem.output.describe(result, path)
        verdict = f"takes {size(result.size)} as a Core ML package in "
        verdict += f"{point.bits:.3g} bits a weight" if point and not point.is_whole else path.dtype
        verdict += f", at {path.snr_db} dB" if path.snr_db not in (None, PERFECT) else ""
        verdict += f" and {result.timing.speedup:.2f}x the speed" if result.timing else ", unverified"
        notes, findings = self._problem.output.coverage(result)
        told = self._result(verdict, [path], findings, [*notes, *self._notes(result, point)])
        return told._replace(chosen=path, scores=result.scores, usage=self._problem.output.usage(result))

    def _unmeasured(self, why: str) -> ModelResult:
        """It cannot be replayed. It is written unverified, unless bits or a fidelity were asked for."""
        if self._goal.needs_palettes:
            path = path_for(self._converted.target, Status.UNSUPPORTED, why)
            fix = "Without --bits and --fidelity it is converted as it is."
            finding = Finding("cannot-replay", Severity.ERROR, "The package cannot be replayed in torch", why, fix)
            return self._result("converts for Core ML, but no recipe can be measured", [path], [finding])
        if not (result := self._published(self._converted.candidate, None)).is_right:
            return self._result(f"has no Core ML package that passes: {result.path().reason}", [result.path()], [])
        return self._success(result, None, {})

    def _unmet(self, search: PaletteSearch, best: Point, gate: Gate, curves: Sequence[dict[str, Any]]) -> ModelResult:
        """Show what ``--bits`` and ``--fidelity`` would each cost the other."""
        budget, where, fix = self._goal.bits, f"in {self._converted.target.dtype}", "Ask for less with --fidelity"
        paths, verdict = [self._rival(best, recipes=curves)], ""
        if budget and curves:
            reaching, where = search.reaching(gate)[:1], f"within {budget:g} bits"
            paths += self._rivals([*reaching, search.uniform(budget), search.whole], paths)
            for point in reaching:
                verdict = f": that takes {math.ceil(100 * point.bits) / 100:g}"
                fix += f", or allow --bits {math.ceil(100 * point.bits) / 100:g}"
        cause = f"The best has {best.fidelity.snr_db:.1f} dB: {gate.miss(best.fidelity)}."
        finding = Finding("fidelity-out-of-reach", Severity.ERROR, f"No recipe passes {where}", cause, f"{fix}.")
        return self._result(f"cannot pass at {gate.snr_db:g} dB {where}{verdict}", paths, [finding])

    def _wanted(self, search: PaletteSearch) -> list[Point]:
        """From the best. On a Mac, Core ML's own arithmetic may leave the smallest just short of the gate."""
        budget, gate = self._goal.bits or math.inf, self._gate
        if not (self._goal.needs_palettes and search.allocator.palettes):
            return [search.whole]
        best = search.within(budget)
        if not gate or gate.miss(search.whole.fidelity):
            return [best]
        if self._goal.bits and self._goal.aim != "size" and not gate.miss(best.fidelity):
            return [best]
        fitting = [point for point in search.reaching(gate) if point.bits <= budget]
        firsts = (
            next((one for one in fitting if one.fidelity.snr_db >= gate.snr_db + margin), None)
            for margin in _MARGINS_DB
        )
        return list(dict.fromkeys(filter(None, firsts))) or [best]

    def _warnings(self, path: Path) -> list[Finding]:
        found = []
        if path.snr_db is not None and not self._gate and path.snr_db < NOISE_DB:
            cause = "A budget of bits sets no fidelity gate, and at this level the results are largely noise."
            title, fix = f"The result has only {path.snr_db} dB", "Allow more bits, or name a level with --fidelity."
            found.append(Finding("low-fidelity", Severity.WARNING, title, cause, fix))
        return found

    def _candidate(self, search: PaletteSearch, point: Point) -> Candidate:
        if point.is_whole:
            return self._converted.candidate
        palettize = Palettize(tuple(zip(search.allocator.layers, point.allocation, strict=True)))
        return self._converted.candidate.then(
            self._converted.target._replace(quantization=Quantization.PALETTES), palettize
        )

    def _write_figures(self, search: PaletteSearch, point: Point, curves: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Put the recipe beside the package. Gives what the report says of them."""
        folder, layers = self._problem.folder, search.allocator.layers
        recipe = {layer.name: bits for layer, bits in zip(layers, point.allocation, strict=True)}
        write_json(folder, "recipe.json", recipe)
        if curves:
            write_json(folder, "sensitivity.json", search.sensitivity())
        return {
            "bits": round(point.bits, 3),
            "recipe": recipe,
            "recipes": [*curves, point.to_json("chosen")] if curves else [],
            "weights_snr_db": round(point.fidelity.snr_db, 1),
        }

    def _searched(self, search: PaletteSearch) -> ModelResult:
        wanted = self._wanted(search)
        curves = search.curves() if search.has_begun else []
        if self._gate and self._gate.miss(wanted[0].fidelity):
            return self._unmet(search, wanted[0], self._gate, curves)
        failed = []
        for point in wanted:
            if not (evaluation := self._published(self._candidate(search, point), point.fidelity.snr_db)).is_right:
                failed.append(self._row(point, evaluation.status, evaluation.path().reason))
                continue
            result = self._success(evaluation, point, self._write_figures(search, point, curves))
            even = [search.uniform(self._goal.bits or point.bits)] if curves else []
            return result._replace(
                paths=[*result.paths, *failed, *self._rivals([*even, search.whole], [*result.paths, *failed])],
                findings=[*self._warnings(result.paths[0]), *result.findings],
                notes=[*result.notes, search.note()] if curves else result.notes,
            )
        return self._result(f"has no Core ML package that passes: {failed[0].reason}", failed, [])

    def run(self) -> ModelResult:
        if not self._converted.fidelity:
            return self._unmeasured(self._converted.remark)
        try:
            return self._searched(PaletteSearch(self._problem, self._converted, self._oldest_os))
        except BackendError as error:
            return self._unmeasured(gist(error.message, 160))
