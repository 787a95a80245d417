"""Optimize one model: plan, search, time the best against each other, and prove the winner from its own folder."""

import math
import sys
from collections.abc import Iterator, Sequence

from doctor.evaluation import explaining, ranking
from doctor.evaluation.benchmark import BenchmarkError, Timing, benchmark
from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.load import LoadMeter
from doctor.evaluation.planning import Plan, Planner
from doctor.evaluation.profiling import explain_slowdowns
from doctor.evaluation.results import ModelResult
from doctor.models.dataset import shapes_of
from doctor.report import Finding, Path, Severity
from doctor.reports.summary import duration
from doctor.strategies import other_sizes
from doctor.strategies.front import admitting_flags, on_the_front
from doctor.strategies.goal import Problem
from doctor.strategies.precision import PrecisionSearch
from doctor.wording import count, gist, listed, size
from matrix.errors import UsageError
from matrix.selection import HEAVY_OPS
from probes.api.backend import Backend
from probes.api.models import BATCH, MODULE, Quantization, Target
from probes.api.outcome import ELSEWHERE, FAILURES
from probes.api.recipes import Tuner
from probes.api.trials import PERFECT
from probes.backends import BACKENDS
from probes.backends.torch.recipes import CompileOnLoad, SaveCode
from probes.dtypes import HALVES

_FINALISTS, _FINAL_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 3, 10, 5, 15
#: Paths that are this close are as good as each other, and the more faithful one wins.
_TIE = 0.02
_NOISY = 0.15
#: No other size makes up for being this much slower.
_FAR_BEHIND = 3


class _Planner(Planner):
    def rule_out(self, target: Target) -> str:
        backend = BACKENDS[target.backend]
        if backend.platform not in ("", sys.platform):
            return f"it cannot be run here; --backend {backend.name} converts for it"
        if target.quantization and target.quantization.rounds_activations and not self.evaluator.dataset.calibration:
            return "it needs 8 or more real inputs from --inputs"
        rewritten = any(one.for_target(target) != one for one in (*backend.savers(), *backend.converters()))
        if not self.wants_speed and target.dtype in HALVES and target.dtype != self.model.dtype:
            return "" if rewritten or backend.needs_typed_graph else "its file is the float32 one"
        return ""

    def tuners(self, backend: Backend) -> Sequence[Tuner]:
        may_gain = self.model.behaviour.has_attention or self.can_fix_size(Target(backend.name, "cpu", "float32"))
        worthwhile = (one for one in backend.tuners() if (not self.model.is_small if one.is_slow else may_gain))
        return list(worthwhile) if self.wants_speed else []

    def _failing_cell(self, target: Target) -> str:
        """A graph keeps single ops wide where it must. An eager model has one dtype, unless its own code casts."""
        eager = self.model.spec.format == MODULE and target.backend == self.evaluator.own_target.backend
        ops = self.ops if eager else [op for op in HEAVY_OPS if op in self.ops]
        failed = [outcome for outcome in self.outcomes(target, ops) if outcome.status in FAILURES]
        if failed and (
            not eager or self.evaluator.hazards.scan(self.model, target, self.evaluator.dataset.samples[:1])
        ):
            return f"{failed[0].cell.id} is {failed[0].status}"
        return ""

    def rule_out_by_cells(self, plan: Plan) -> str:
        target = plan.target
        if target.dtype == self.model.dtype:  # a repair may mend what fails there
            return ""
        if reason := self._failing_cell(target):
            return reason
        if self.needs_gain and not plan.runs_as and (slower := ranking.hopeless_slowdown(self.session, target)):
            return f"no gain: {target.cell(HEAVY_OPS[0]).id} and others run {slower:.0f}x slower"
        return ""

    def _sort_key(self, plan: Plan) -> tuple[int, ...]:
        """Those that keep the precision come first: the others are made from them, and must beat them."""
        target, reference = plan.target, self.evaluator.own_target
        is_slow, scheme = bool(plan.tuner and plan.tuner.is_slow), [None, *Quantization].index(target.quantization)
        return is_slow, target != reference, target.dtype != reference.dtype, scheme

    def in_order(self) -> list[Plan]:
        backends = [one for one in BACKENDS.values() if self.filters.admit(one.name)]
        names = [one.name for one in backends if self.reaches(one) or one.name in self.filters.backends]
        return sorted((plan for name in names for plan in self.plans(name)), key=self._sort_key)


def _timing(evaluation: Evaluation) -> Timing:
    return evaluation.timing or Timing(math.inf, math.inf, 0.0)


class _Selection:
    def __init__(self, problem: Problem, search: PrecisionSearch) -> None:
        self._problem, self._evaluator, self._search = problem, problem.evaluator, search
        self._by_size = problem.goal.aim == "size"
        #: Other programs took the cores during the final.
        self.is_crowded = False
        self.is_by_cpu_time = False

    def _passing(self) -> list[Evaluation]:
        """An export that fixes axes does not compete with one that keeps them."""
        passing = [one for one in self._search.found if self._search.passes(one)]
        exported = [one for one in passing if one.target.backend != self._evaluator.own_target.backend]
        fewest = min((len(one.fixed_axes) for one in exported or passing), default=0)
        return [one for one in passing if len(one.fixed_axes) <= fewest]

    def _is_original(self, evaluation: Evaluation) -> bool:
        return self._search.baseline is not None and evaluation.target == self._search.baseline.target

    def _rivals(self) -> list[Evaluation]:
        return [one for one in self._passing() if not self._is_original(one)]

    def _finalists(self) -> list[Evaluation]:
        """Those that could be the fastest, or the smallest."""
        if self._by_size:
            return sorted(self._rivals(), key=lambda one: one.size)[:1]
        others = sorted(self._rivals(), key=lambda one: _timing(one).best)
        return [one for one in others[:_FINALISTS] if _timing(one).best < 1.5 * _timing(others[0]).best]

    def _benchmark(self, timed: Sequence[Evaluation], rounds: int, by_cpu_time: bool = False) -> list[Timing]:
        configs = [one.run.config for one in timed if one.run]
        return benchmark(self._evaluator.session, configs, self._evaluator.dataset.timed, rounds, by_cpu_time)

    def _look_again(self) -> None:
        """None is kept out of the final by one timing, which another program may have spoilt."""
        finalists = self._finalists()
        if self._by_size or self._problem.budget.is_spent or not finalists:
            return
        for one in (one for one in self._rivals() if one not in finalists and one.timing):
            if _timing(one).best < ranking.HOPELESSLY_SLOWER * _timing(finalists[0]).best:
                one.timing = min(_timing(one), *self._benchmark([one], 1), key=lambda timing: timing.best)

    def _time(self, finalists: list[Evaluation]) -> list[Evaluation]:
        """Gives those that were in the final. The others' short timings are held against the original's best."""
        baseline = self._search.baseline
        assert baseline
        a_round = sum(_timing(one).best for one in (baseline, *finalists)) / 1000
        seconds = 0 if self._problem.budget.is_spent else _FINAL_SECONDS
        rounds = min(max(int(seconds / a_round), _FEWEST_ROUNDS), _MOST_ROUNDS) if finalists else 3
        self._problem.say(f"timing the original and {count(len(finalists), 'finalist')}, for {rounds} rounds")
        meter = LoadMeter()
        own, *timings = self._benchmark([baseline, *finalists], rounds)
        self.is_crowded = bool(finalists) and meter.is_crowded(self._evaluator.trials.threads)
        on_cpu = all(
            one.run and one.target.device == "cpu" and "threads" in one.run.config.settings
            for one in (baseline, *self._rivals())
        )
        self.is_by_cpu_time = self.is_crowded and on_cpu
        if self.is_by_cpu_time:  # the timings that chose the finalists were spoilt too
            self._problem.say("other programs are using the cores, so timing again by CPU time")
            finalists = finalists if self._by_size else self._rivals()
            own, *timings = self._benchmark([baseline, *finalists], _FEWEST_ROUNDS, by_cpu_time=True)
        for one in self._search.everything():
            if one in finalists:
                one.timing = timings[finalists.index(one)]
            elif one.timing and self._is_original(one):
                one.timing = own
            elif one.timing:
                one.timing = one.timing._replace(speedup=own.best / one.timing.best)
            one.is_crowded = self.is_crowded
            one.is_timing_spoilt = self.is_crowded and not (on_cpu and (one in finalists or self._is_original(one)))
        return finalists

    def _best(self, finalists: Sequence[Evaluation]) -> Evaluation:
        original = next(filter(self._is_original, self._passing()), None)
        rivals = [one for one in finalists if self._by_size or not original or _timing(one).beats_original]
        if original and (self._by_size or not rivals):
            rivals.append(original)
        worth = {one: 1 / one.size if self._by_size else _timing(one).speedup for one in rivals}
        tied = [one for one in rivals if worth[one] >= (1 - _TIE) * max(worth.values())]
        return max(tied, key=lambda one: (one is original, one.fidelity and min(one.fidelity.snr_db, 60), worth[one]))

    def winner(self) -> Evaluation | None:
        """Whoever fails in the final, or from its folder, drops out, and the others are timed again."""
        while self._passing():
            try:
                self._look_again()
                finalists = self._time(self._finalists())
            except BenchmarkError as failure:
                failed = [one for one in self._rivals() if one.run and one.run.config is failure.config]
                for one in failed or self._passing():  # without the original, nothing can be timed
                    one.fail(failure.error.status, remark=gist(failure.error.message, 160))
                continue
            best = self._best(finalists)
            self._problem.say(f"loading {best.path().id} from its folder in a fresh process")
            if self._problem.output.publish(best, self._evaluator.criteria):
                self._problem.output.describe(best, best.measured_path())
                return best
        return None

    def at_other_sizes(self, winner: Evaluation) -> tuple[list[str], list[Finding]]:
        """Against the best of each other runtime and dtype, unless it is hopeless."""
        if self._by_size or self.is_crowded or self._problem.budget.is_spent:
            return [], []
        slowest_first = sorted(self._passing(), key=lambda one: (one is winner, -_timing(one).best))
        by_kind = {
            (BACKENDS[one.target.backend].runtime, one.target.device, one.target.kernel_dtype): one
            for one in slowest_first
        }
        rivals = [one for one in by_kind.values() if _timing(one).best < _FAR_BEHIND * _timing(winner).best]
        return other_sizes.compare(self._evaluator, winner, [one for one in rivals if one is not winner])

    def _why_it_lost(self, loser: Evaluation, winner: Evaluation | None) -> str:
        if self._is_original(loser):
            return "the original"
        if winner is None or loser is winner:
            return ""
        if len(loser.fixed_axes) > len(winner.fixed_axes):
            return "takes fewer sizes"
        if self._by_size:
            return "larger" if loser.size > (1 + _TIE) * winner.size else "no smaller"
        if _timing(loser).speedup < (1 - _TIE) * _timing(winner).speedup:
            return "slower"
        return "faster only within the noise" if self._is_original(winner) else "no faster"

    def paths(self, winner: Evaluation | None) -> list[Path]:
        """One for each target, and every other try that is on the front."""
        found, passing = self._search.found, self._passing()
        front = on_the_front(self._search.everything(), winner, self._by_size)
        shown = [*found, *(one for one in front if one not in found)]
        paths = []
        for one in sorted(shown, key=lambda one: (one is not winner, one not in passing, -_timing(one).speedup)):
            path = one.measured_path(self._why_it_lost(one, winner))
            if one not in found:
                path = path._replace(variant=f"{path.variant or 'static'}-{path.snr_db}dB")
            if one in front and (flags := admitting_flags(self._evaluator, one)):
                reason = f"{path.reason}; passes with {listed(flags, 'or')}"
                path = path._replace(reason=reason, measured={**(path.measured or {}), "passes_with": flags})
            paths.append(path)
        return paths

    def verdict(self, winner: Evaluation, path: Path) -> str:
        if self._is_original(winner):
            how = "as repaired" if winner.model and winner.model.changes else "as it is"
            wins = "is smaller" if self._by_size else "beats it by more than the noise"
            return f"is kept {how}: no path that passes {wins}"
        fidelity = "with the same results on these inputs" if path.snr_db == PERFECT else f"at {path.snr_db} dB"
        gain = f"takes {size(winner.size)}" if self._by_size else f"runs {_timing(winner).speedup:.2f}x as fast"
        if self.is_crowded and not self._by_size:
            gain = f"{gain} on one thread" if self.is_by_cpu_time else "runs, at a speed that was not measured,"
        if winner.fidelity and winner.fidelity.equal is not None and path.snr_db != PERFECT:
            equal = f"with {winner.fidelity.equal:.1%} of its integers equal"
            fidelity = equal if winner.fidelity.output == winner.fidelity.least_equal else f"{fidelity} and {equal}"
        emulated = f", which computes in {path.runs_as} here" if path.runs_as and path.runs_as not in ELSEWHERE else ""
        return f"{gain} with {ranking.describe(path)}{emulated}, {fidelity}"

    def caveats(self, winner: Evaluation) -> Iterator[Finding]:
        timing = _timing(winner)
        if CompileOnLoad() in winner.candidate.recipes:
            cause = (
                "torch.compile builds its kernels at the first call, and again for a new size. That can take minutes."
            )
            fix = "Give the machine that loads it a C++ compiler, or Triton for a GPU."
            yield Finding("compiles-on-load", Severity.WARNING, "The result compiles itself as it starts", cause, fix)
        if SaveCode() in winner.candidate.recipes:
            cause = "No export was right, so the folder runs your function again and gives it the measured weights."
            fix = "Keep the packages and data files that the function reads within its reach."
            yield Finding(
                "needs-its-code", Severity.WARNING, "The result builds the model with your own code", cause, fix
            )
            return
        if self.is_crowded:
            how = "by CPU time on one thread" if self.is_by_cpu_time else "too roughly to give a figure"
            cause = "Waiting for a core harms some runtimes far more than others, so the usual timing would mislead."
            title = f"Other programs were using the cores, so the paths were timed {how}"
            yield Finding("noisy-timing", Severity.WARNING, title, cause, "Run it again on a quiet machine.")
        elif timing.spread > _NOISY:
            title = f"The timings varied by {timing.spread:.0%} from round to round"
            cause = "Other programs were probably using the machine. That harms some runtimes far more than others."
            yield Finding("noisy-timing", Severity.WARNING, title, cause, "Run it again on a quiet machine.")
        if not (self._by_size or self._is_original(winner) or timing.beats_original):
            cause = f"It has {timing.speedup:.2f}x the speed. The original's own path is ruled out, or cannot be saved."
            yield Finding(
                "no-gain",
                Severity.WARNING,
                "The result is not clearly faster than the original",
                cause,
                "Allow more paths.",
            )


def plan(problem: Problem) -> tuple[Planner, list[Plan]]:
    planner, model = _Planner(problem.evaluator, problem.filters, problem.goal.aim == "speed"), problem.evaluator.model
    if not (plans := planner.in_order()):
        raise UsageError(f"no path fits {model.name}, which is in {model.dtype}, and these filters.")
    return planner, plans


def dry_run(planner: Planner, plans: Sequence[Plan]) -> ModelResult:
    paths = [
        one.path()._replace(reason=one.reason or "would be built", measured={"planned": not one.reason})
        for one in plans
    ]
    wanted = sum(not one.reason for one in plans)
    verdict = f"has {count(wanted, 'path')} worth building, of {len(plans)}"
    return ModelResult(verdict, paths, cells=list(planner.cells.values()), planned=wanted > 0)


def _sizes_refused(winner: Evaluation) -> list[str]:
    assert winner.model
    takes = "; ".join(f"{spec.name} {spec.describe()}" for spec in winner.model.inputs)
    if not winner.fixed_axes:
        has_fixed_rows = any(spec.dims and 0 not in spec.dynamic_axes for spec in winner.model.inputs)
        return [f"It takes {takes}, and refuses other sizes."] * (has_fixed_rows and winner.model.has_guessed_axes)
    kept = "Only the batch is dynamic" if winner.model.axes == [BATCH] else f"It fixes {listed(winner.fixed_axes)}"
    return [f"{kept}: no export was right at other sizes. It takes {takes}, and refuses the rest."]


def _in_service(winner: Evaluation) -> list[str]:
    if not (service := winner.service):
        return []
    told = [f"loads in {duration(service.load_ms)}"]
    told += [f"takes {duration(service.median_ms)} a call ({duration(service.p95_ms)} at the 95th percentile)"]
    told = [] if winner.is_crowded else told
    told += [f"peaks at {size(service.peak_bytes)}"] if service.peak_bytes else []
    return [f"By itself in a fresh process, it {listed(told)}."] if told else []


def _within_reach(paths: Sequence[Path]) -> list[str]:
    """The most faithful path that is better than the winner and missed the gate."""
    admitted = [path for path in paths if (path.measured or {}).get("passes_with")]
    if not (closest := max(admitted, key=lambda path: path.snr_db or 0, default=None)):
        return []
    return [f"{closest.id} misses the gate, and passes with {listed((closest.measured or {})['passes_with'], 'or')}."]


def optimize(problem: Problem, planner: Planner, plans: Sequence[Plan]) -> ModelResult:
    evaluator, search = problem.evaluator, PrecisionSearch(problem, planner)
    search.run_all([one for one in plans if not one.reason])
    selection = _Selection(problem, search)
    winner = selection.winner()
    if problem.goal.aim == "speed" and not (selection.is_crowded or problem.budget.is_spent):
        explain_slowdowns(evaluator, search.with_their_bases())
    paths, cells = selection.paths(winner) + [one.path() for one in plans if one.reason], list(planner.cells.values())
    if winner is None or winner.model is None:
        findings = explaining.findings(
            evaluator, [(explaining.explain(evaluator, one), one.path()) for one in search.found]
        )
        notes = [*_within_reach(paths), *search.notes()]
        return ModelResult("has no path that works and passes", paths, None, findings, cells, notes)
    findings = [*selection.caveats(winner), *explaining.findings(evaluator, [(winner, paths[0])])]
    findings += evaluator.metric_warnings(winner)
    shapes = ", ".join("x".join(map(str, shape)) or "1" for shape in shapes_of(evaluator.dataset.timed).values())
    threads = 1 if selection.is_by_cpu_time else evaluator.trials.threads
    timed = f"Timed in turns on one call ({shapes}), with {count(threads, 'thread')}."
    notes, few_inputs = problem.output.coverage(winner)
    verdict, changes = selection.verdict(winner, paths[0]), winner.model.changes
    on_sizes, other_winners = selection.at_other_sizes(winner)
    findings += other_winners
    notes += [timed, *on_sizes, *_in_service(winner), *_sizes_refused(winner), *_within_reach(paths), *search.notes()]
    result = ModelResult(verdict, paths, paths[0], findings + few_inputs, cells, notes, changes)
    return result._replace(scores=winner.scores, usage=problem.output.usage(winner))
