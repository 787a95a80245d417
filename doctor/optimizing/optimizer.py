"""Optimize one model: plan, search, race the best, and prove the winner from its own folder."""

from __future__ import annotations

import os
from collections.abc import Sequence

from doctor import paths
from doctor.checking import faults
from doctor.optimizing import folder
from doctor.optimizing.builder import AS_CODE, Builder
from doctor.optimizing.candidate import Candidate
from doctor.optimizing.job import Job, Result
from doctor.optimizing.original import Unverifiable, track_for
from doctor.optimizing.plan import Plan, Planned
from doctor.optimizing.search import Search
from doctor.optimizing.track import Failed
from doctor.report import ERROR, WARNING, Finding, Path
from doctor.wording import count, gist, size
from matrix.errors import UsageError
from probes.models import PERFECT, calls
from probes.outcome import SKIPPED, WRONG

_FINALISTS = 3
_FINAL_SECONDS = 10
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 15
#: Paths that are this close are as good as each other, and the more faithful one wins.
_TIE = 0.02
_NOISY = 0.15


def planned(job: Job, plan: Plan, entries: Sequence[Planned]) -> Result:
    shown = [
        entry.path._replace(status=SKIPPED, reason="would be built", measured={"planned": True})
        if entry.is_open
        else entry.path._replace(measured={"planned": False})
        for entry in entries
    ]
    built = count(sum(entry.is_open for entry in entries), "path")
    return Result(f"has {built} worth building, of {len(entries)}", shown, cells=list(plan.cells.values()))


class Optimizer:
    def __init__(self, job: Job, plan: Plan) -> None:
        self._job, self._plan = job, plan
        self._track, outputs = track_for(job)
        self._builder = Builder(job, outputs, [call for call, _ in self._track.odd])
        self._search = Search(job, plan, self._track, self._builder)

    def _passing(self) -> list[Candidate]:
        return [one for one in self._search.found if one.passes]

    def _finalists(self) -> list[Candidate]:
        """Those that could be the fastest, or the smallest."""
        others = [one for one in self._passing() if not self._search.is_original(one)]
        if self._job.goal.aim == "size":
            return sorted(others, key=lambda one: one.size)[:1]
        others.sort(key=lambda one: one.milliseconds)
        return [one for one in others[:_FINALISTS] if one.milliseconds < 1.5 * others[0].milliseconds]

    def _race(self, finalists: Sequence[Candidate]) -> None:
        """The others' short timings are then held against the original's best, which more rounds have shown."""
        original = self._search.original
        assert original
        a_round = sum(one.milliseconds * (1 + one.speedup) / 1000 for one in finalists)
        rounds = min(max(int(_FINAL_SECONDS / a_round), _FEWEST_ROUNDS), _MOST_ROUNDS) if finalists else 3
        self._job.say(f"timing the original and {count(len(finalists), 'finalist')}, for {rounds} rounds")
        entrants = [original, *(one.entrant for one in finalists)]
        try:
            own, *paces = self._track.race(entrants, rounds)
        finally:
            for entrant in entrants:
                self._track.close(entrant)
        for one in self._search.found:
            if one in finalists:
                one.pace = paces[finalists.index(one)]
            elif one.pace:
                one.pace = own if self._search.is_original(one) else one.pace._replace(speedup=own.best / one.pace.best)

    def _best(self, finalists: Sequence[Candidate]) -> Candidate:
        by_size = self._job.goal.aim == "size"
        original = next(filter(self._search.is_original, self._passing()), None)
        rivals = [one for one in finalists if by_size or not original or (one.pace and one.pace.beats_original)]
        rivals += [original] if original and (by_size or not rivals) else []
        worth = {one: 1 / one.size if by_size else one.speedup for one in rivals}
        tied = [one for one in rivals if worth[one] >= (1 - _TIE) * max(worth.values())]
        return max(tied, key=lambda one: (one is original, one.fidelity and min(one.fidelity.snr_db, 60), worth[one]))

    def _winner(self) -> Candidate | None:
        """Whoever fails in the final, or from its folder, drops out, and the others race again."""
        while self._passing():
            finalists = self._finalists()
            try:
                self._race(finalists)
            except Failed as failure:
                for one in [one for one in finalists if one.entrant is failure.entrant] or self._passing():
                    one.fail(failure.status, gist(str(failure), 160))
                continue
            if self._proven(best := self._best(finalists)):
                return best
        return None

    def _proven(self, candidate: Candidate) -> bool:
        job = self._job
        job.say(f"loading {candidate.path.id} from its folder in a fresh process")
        script, pairs = os.path.join(job.folder, folder.SCRIPT), self._track.pairs_for(candidate.path.backend)
        folder.fill(job, candidate.entrant, candidate.reported())
        try:
            found, odd = self._track.judge_script(candidate.entrant["runtime"], script, pairs)
        except Failed as failure:
            candidate.fail(failure.status, f"its folder does not run: {gist(str(failure), 160)}")
            return False
        candidate.fidelity = found
        if reason := self._search.miss(candidate.path, found, odd):
            candidate.fail(WRONG, f"from its folder: {reason}")
            return False
        folder.describe(job, candidate.entrant, candidate.reported())
        return True

    def _why_it_lost(self, loser: Candidate, winner: Candidate | None) -> str:
        if self._search.is_original(loser):
            return "the original"
        if winner is None or loser is winner:
            return ""
        if self._job.goal.aim == "size":
            return "larger" if loser.size > (1 + _TIE) * winner.size else "no smaller"
        if loser.speedup < (1 - _TIE) * winner.speedup:
            return "slower"
        return "faster only within the noise" if self._search.is_original(winner) else "no faster"

    def _verdict(self, winner: Candidate, path: Path) -> str:
        by_size = self._job.goal.aim == "size"
        if self._search.is_original(winner):
            beaten = "is smaller" if by_size else "beats it by more than the noise"
            return f"is kept{' as repaired' if winner.repairs else ' as it is'}: no path that passes {beaten}"
        fidelity = "with the same results on these inputs" if path.snr_db == PERFECT else f"at {path.snr_db} dB"
        gain = f"takes {size(winner.size)}" if by_size else f"runs {winner.speedup:.2f}x as fast"
        return f"{gain} with {paths.describe(path)}, {fidelity}"

    def _findings(self, winner: Candidate | None) -> list[Finding]:
        met = [(fault, one.path.id) for one in self._search.found for fault in one.faults]
        if winner is None:
            return faults.fold(met, ERROR, "", self._job.samples.made_up, self._job.lab.environment)
        assert winner.pace
        if AS_CODE in winner.steps:
            cause = "No export was right, so the folder runs your function again and gives it the measured weights."
            fix = "Keep the packages and data files that the function reads within its reach."
            return [Finding("needs-its-code", WARNING, "The result builds the model with your own code", cause, fix)]
        if winner.pace.spread > _NOISY:
            title = f"The timings varied by {winner.pace.spread:.0%} from round to round"
            cause = "Other programs were probably using the machine. That harms some runtimes far more than others."
            return [Finding("noisy-timing", WARNING, title, cause, "Run it again on a quiet machine.")]
        if self._job.goal.aim == "size" or self._search.is_original(winner) or winner.pace.beats_original:
            return []
        cause = f"It has {winner.speedup:.2f}x the speed. The original's own path is ruled out, or cannot be saved."
        return [Finding("no-gain", WARNING, "The result is no faster than the original", cause, "Allow more paths.")]

    def run(self, entries: Sequence[Planned]) -> Result:
        self._search.run([entry for entry in entries if entry.is_open])
        winner = self._winner()
        found = sorted(self._search.found, key=lambda one: (one is not winner, not one.passes, -one.speedup))
        shown = [one.reported(self._why_it_lost(one, winner)) for one in found]
        shown += [entry.path for entry in entries if not entry.is_open]
        cells, findings = list(self._plan.cells.values()), self._findings(winner)
        if winner is None:
            return Result("has no path that works and passes", shown, None, findings, cells)
        shapes = ", ".join(
            "x".join(map(str, part.shape)) or "1" for part in calls.load(self._job.samples.usual).values()
        )
        timed = f"Timed in turns on one call ({shapes}), with {count(self._builder.threads, 'thread')}."
        repairs = list(winner.repairs.items())
        return Result(self._verdict(winner, shown[0]), shown, shown[0], findings, cells, [timed], repairs)


def optimize(job: Job) -> Result:
    plan = Plan(job)
    entries = plan.make()
    if not entries:
        raise UsageError(f"no path fits {job.model.name}, which is in {job.model.dtype}, and these filters.")
    if job.goal.dry_run:
        return planned(job, plan, entries)
    if not any(entry.is_open for entry in entries):
        return Result("has no path that can be built here", [entry.path for entry in entries])
    try:
        return Optimizer(job, plan).run(entries)
    except Unverifiable as error:
        return Result(f"cannot be optimized: {error}", findings=error.findings)
