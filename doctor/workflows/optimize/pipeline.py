"""Run a pipeline's optimized networks together, and give more precision to the one that spoils its pictures."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from doctor.evaluation import output
from doctor.evaluation.criteria import Gate, gate_of
from doctor.evaluation.pictures import Pictures
from doctor.evaluation.results import ModelResult
from doctor.report import Finding, Severity
from doctor.strategies.goal import Problem
from doctor.wording import count, gist
from probes.api.errors import BackendError
from probes.api.trials import Fidelity

#: In dB: what a network is asked for beyond what the pictures lack.
_MARGIN_DB = 3.0
#: At its second miss a network is held to this, which no lower precision reaches.
_FULL_PRECISION_DB = 80.0


class PipelineOutcome(NamedTuple):
    """What running the pipeline showed. With no ``figures``, its folder holds only the networks."""

    figures: dict[str, Any] | None = None
    notes: Sequence[str] = ()
    findings: Sequence[Finding] = ()

    @property
    def pictures_differ(self) -> bool:
        return any(finding.severity is Severity.ERROR for finding in self.findings)

    def for_manifest(self) -> dict[str, Any]:
        """A folder is passed on, and the pictures came of the user's prompts."""
        return (
            {"pipeline": {key: one for key, one in self.figures.items() if key != "pictures"}} if self.figures else {}
        )

    def verdict(self) -> str:
        assert self.figures
        speed = f" {self.figures['speedup']:.2f}x as fast" if self.figures["speedup"] else ""
        return f"makes a whole picture{speed}, at {self.figures['snr_db']} dB"


def not_run(why: str) -> PipelineOutcome:
    title = "The networks were verified one by one, and the folder cannot make a picture"
    cause = f"The whole pipeline could not be verified: {gist(why, 300)}. The errors of its steps may add up."
    return PipelineOutcome(
        findings=[Finding("no-picture", Severity.WARNING, title, cause, "Load each network's own folder.")]
    )


def _pictures_differ(network: str | None, fidelity: Fidelity, gate: Gate) -> PipelineOutcome:
    title = f"The finished pictures have {fidelity.snr_db:.1f} dB: {gate.miss(fidelity)}"
    cause = f"The errors of {network} add up over the steps, and no path that was allowed gives it more precision."
    fix = "Allow float32 too, or lower --fidelity."
    if not network:
        cause, fix = "No network has more precision to gain.", "Try another --backend, or one network with --component."
    return PipelineOutcome(findings=[Finding("picture-differs", Severity.ERROR, title, cause, fix)])


def _held_to(problem: Problem, snr_db: float) -> Problem:
    criteria = replace(problem.evaluator.criteria, gate=gate_of(snr_db), drop_replaces_gate=False)
    return problem._replace(
        evaluator=replace(problem.evaluator, criteria=criteria), goal=problem.goal._replace(fidelity=snr_db)
    )


class PipelineSearch:
    """``optimize`` builds one network again, and its result takes the old one's place in ``results``."""

    def __init__(
        self,
        pictures: Pictures,
        problems: dict[str, Problem],
        results: dict[str, ModelResult],
        optimize: Callable[[Problem], ModelResult],
        say: Callable[[str], None],
    ) -> None:
        self._pictures, self._problems, self._results, self._optimize = pictures, problems, results, optimize
        self._say, self._gate = say, next(iter(problems.values())).evaluator.criteria.gate
        self._refined: list[str] = []

    def _culprit(self) -> str | None:
        """Of the networks that give up precision, the one that does the most harm by itself."""
        lossy = [name for name, one in self._results.items() if one.chosen and one.chosen.dtype != "float32"]
        lossy = [name for name in lossy if self._refined.count(name) < 2]
        if len(lossy) > 1:
            with suppress(BackendError):  # the pictures miss the gate all the same
                return min(lossy, key=lambda name: self._pictures.with_only(name).snr_db)
        return next(iter(lossy), None)

    def _refine(self, network: str, fidelity: Fidelity) -> bool:
        chosen = self._results[network].chosen
        assert chosen and chosen.snr_db is not None
        wanted_db: float = round(chosen.snr_db + max(self._gate.shortfall_db(fidelity), 0) + _MARGIN_DB)
        wanted_db = _FULL_PRECISION_DB if network in self._refined else min(wanted_db, _FULL_PRECISION_DB)
        self._say(f"the pictures have {fidelity.snr_db:.1f} dB, so {network} is built again for {wanted_db:g} dB")
        self._refined.append(network)
        self._results[network] = self._optimize(_held_to(self._problems[network], wanted_db))
        return bool(self._results[network].chosen)

    def _search(self) -> PipelineOutcome:
        while self._gate.miss(fidelity := self._pictures.from_folder()):
            if not ((network := self._culprit()) and self._refine(network, fidelity)):
                return _pictures_differ(network, fidelity, self._gate)
        if is_timed := not next(iter(self._problems.values())).budget.is_spent:
            self._say("timing a whole picture")
        notes = [f"Compared {count(fidelity.calls, 'finished picture')} with the original's, from the same noise."]
        notes += [f"The errors of {name} added up, so it got more precision." for name in dict.fromkeys(self._refined)]
        figures = {"snr_db": round(fidelity.snr_db, 1), **self._pictures.figures(is_timed)}
        if not figures["speedup"]:
            why = "other programs were using the cores" if is_timed else "the budget was spent"
            notes.append(f"A whole picture has no speed-up, as {why}. The networks' own say little of it.")
        return PipelineOutcome(figures, notes)

    def run(self, folder: str) -> PipelineOutcome:
        self._say("running the whole pipeline")
        try:
            self._pictures.write(list(self._results))
            output.write_manifest(folder, {"components": list(self._results)})
            whole = self._search()
        except BackendError as error:
            whole = not_run(str(error))
        for name in () if whole.figures else set(os.listdir(folder)) - set(self._results):
            (shutil.rmtree if os.path.isdir(path := os.path.join(folder, name)) else os.remove)(path)
        return whole
