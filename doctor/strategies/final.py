"""Time the best candidates against the original, and prove the winner from its own folder."""

import math
from collections.abc import Sequence

from doctor.evaluation import generated, ranking
from doctor.evaluation.benchmark import BenchmarkError, Timing, benchmark
from doctor.evaluation.evaluation import Evaluation
from doctor.evaluation.load import LoadMeter
from doctor.report import Finding
from doctor.strategies import other_sizes
from doctor.strategies.goal import Problem
from doctor.strategies.precision import PrecisionSearch
from doctor.wording import count, gist
from probes.backends import BACKENDS

_FINALISTS, _FINAL_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 3, 10, 5, 15
#: Paths that are this close are as good as each other, and the more faithful one wins.
TIE = 0.02
#: No other size makes up for being this much slower.
_FAR_BEHIND = 3
#: A call that takes this many times its time in the final has probably waited for a core.
_HELD_UP = 1.5


def timing_or_worst(evaluation: Evaluation) -> Timing:
    return evaluation.timing or Timing(math.inf, math.inf, 0.0)


def _best_turn(evaluation: Evaluation) -> float:
    return evaluation.cost(by_size=False)


class Final:
    def __init__(self, problem: Problem, search: PrecisionSearch) -> None:
        self._problem, self._evaluator, self._search = problem, problem.evaluator, search
        self.by_size = problem.goal.aim == "size"
        #: Other programs took the cores during the final.
        self.is_machine_busy = False
        self.is_by_cpu_time = False

    def passing(self) -> list[Evaluation]:
        """An export that fixes axes does not compete with one that keeps them."""
        passing = [one for one in self._search.found if self._search.passes(one)]
        exported = [one for one in passing if one.target.backend != self._evaluator.own_target.backend]
        fewest = min((len(one.fixed_axes) for one in exported or passing), default=0)
        return [one for one in passing if len(one.fixed_axes) <= fewest]

    def is_original(self, evaluation: Evaluation) -> bool:
        """A generative model in its own precision on torch is driven by another loop than the original."""
        baseline = self._search.baseline
        return baseline is not None and evaluation.target == baseline.target and not self._evaluator.model.generation

    def _rivals(self) -> list[Evaluation]:
        return [one for one in self.passing() if not self.is_original(one)]

    def _finalists(self) -> list[Evaluation]:
        """Those that could be the fastest, or the smallest."""
        if self.by_size:
            return sorted(self._rivals(), key=lambda one: one.size)[:1]
        others = sorted(self._rivals(), key=_best_turn)
        return [one for one in others[:_FINALISTS] if _best_turn(one) < 1.5 * _best_turn(others[0])]

    def _benchmark(self, timed: Sequence[Evaluation], rounds: int, by_cpu_time: bool = False) -> list[Timing]:
        configs = [one.run.config for one in timed if one.run]
        return benchmark(self._evaluator.session, configs, self._evaluator.dataset.timed, rounds, by_cpu_time)

    def _look_again(self) -> None:
        """None is kept out of the final by one timing, which another program may have spoilt."""
        finalists = self._finalists()
        if self.by_size or self._problem.budget.is_spent or not finalists:
            return
        for one in (one for one in self._rivals() if one not in finalists and one.timing):
            if _best_turn(one) < ranking.HOPELESSLY_SLOWER * _best_turn(finalists[0]):
                one.timing = min(timing_or_worst(one), *self._benchmark([one], 1), key=lambda timing: timing.best)

    def _time(self, finalists: list[Evaluation]) -> list[Evaluation]:
        """Gives those that were in the final. The others' short timings are held against the original's best."""
        baseline = self._search.baseline
        assert baseline
        a_round = sum(_best_turn(one) for one in (baseline, *finalists)) / 1000
        seconds = 0 if self._problem.budget.is_spent else _FINAL_SECONDS
        rounds = min(max(int(seconds / a_round), _FEWEST_ROUNDS), _MOST_ROUNDS) if finalists else 3
        self._problem.say(f"timing the original and {count(len(finalists), 'finalist')}, for {rounds} rounds")
        meter = LoadMeter()
        own, *timings = self._benchmark([baseline, *finalists], rounds)
        self.is_machine_busy = meter.is_machine_busy(self._evaluator.trials.threads)
        on_cpu = all(
            one.run and one.target.device == "cpu" and "threads" in one.run.config.settings
            for one in (baseline, *self._rivals())
        )
        self.is_by_cpu_time = self.is_machine_busy and on_cpu
        if self.is_by_cpu_time:  # the timings that chose the finalists were spoilt too
            self._problem.say("other programs are using the cores, so timing again by CPU time")
            finalists = finalists if self.by_size else self._rivals()
            own, *timings = self._benchmark([baseline, *finalists], _FEWEST_ROUNDS, by_cpu_time=True)
        for one in self._search.everything():
            if one in finalists:
                one.timing = timings[finalists.index(one)]
            elif one.timing and self.is_original(one):
                one.timing = own
            elif one.timing:
                one.timing = one.timing._replace(speedup=own.best / one.timing.best)
            one.is_machine_busy = self.is_machine_busy
            one.is_timing_spoilt = self.is_machine_busy and not (on_cpu and (one in finalists or self.is_original(one)))
        return finalists

    def _best(self, finalists: Sequence[Evaluation]) -> Evaluation:
        original = next(filter(self.is_original, self.passing()), None)
        rivals = [one for one in finalists if self.by_size or not original or timing_or_worst(one).is_clearly_faster]
        if original and (self.by_size or not rivals):
            rivals.append(original)
        worth = {one: 1 / one.size if self.by_size else timing_or_worst(one).speedup for one in rivals}
        tied = [one for one in rivals if worth[one] >= (1 - TIE) * max(worth.values())]
        return max(tied, key=lambda one: (one is original, one.fidelity and min(one.fidelity.snr_db, 60), worth[one]))

    def _was_held_up(self, published: Evaluation, meter: LoadMeter) -> bool:
        """Writing its folder is a load too, so the calls must also have been slow."""
        is_slow = published.serving and published.serving.median_ms > _HELD_UP * timing_or_worst(published).milliseconds
        return bool(is_slow) and meter.is_machine_busy(self._evaluator.trials.threads)

    def _generates(self, published: Evaluation) -> bool:
        """False if it is a generative model, and fails when it is left to itself."""
        if self._evaluator.model.generation:
            self._problem.say(f"letting {published.path().id} generate by itself")
            try:
                published.generated = generated.measure(self._evaluator, published)
            except BenchmarkError as failure:
                published.fail(failure.error.status, remark=gist(failure.error.message, 160))
        return published.is_right

    def winner(self) -> Evaluation | None:
        """Whoever fails in the final, or from its folder, drops out, and the others are timed again."""
        while self.passing():
            try:
                self._look_again()
                finalists = self._time(self._finalists())
            except BenchmarkError as failure:
                failed = [one for one in self._rivals() if one.run and one.run.config is failure.config]
                for one in failed or self.passing():  # without the original, nothing can be timed
                    one.fail(failure.error.status, remark=gist(failure.error.message, 160))
                continue
            best = self._best(finalists)
            self._problem.say(f"loading {best.path().id} from its folder in a fresh process")
            meter = LoadMeter()
            if self._problem.output.publish(best, self._evaluator.criteria):
                best.is_serving_spoilt = self.is_machine_busy or self._was_held_up(best, meter)
                if self._generates(best):
                    self._problem.output.describe(best, best.measured_path())
                    return best
        return None

    def at_other_sizes(self, winner: Evaluation) -> tuple[list[str], list[Finding]]:
        """Against the original, and the best of each other runtime and dtype unless it is hopeless."""
        if self.by_size or self.is_machine_busy or self._problem.budget.is_spent or self._evaluator.model.generation:
            return [], []
        slowest_first = sorted(self.passing(), key=lambda one: (one is winner, -_best_turn(one)))
        by_kind = {
            (BACKENDS[one.target.backend].runtime, one.target.device, one.target.kernel_dtype): one
            for one in slowest_first
        }
        rivals = [one for one in by_kind.values() if _best_turn(one) < _FAR_BEHIND * _best_turn(winner)]
        rivals += [one for one in self.passing() if self.is_original(one) and one not in rivals]
        return other_sizes.compare(self._evaluator, winner, [one for one in rivals if one is not winner])
