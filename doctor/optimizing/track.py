"""Judge and time built models. They take turns, so that a change in the machine's load meets them all."""

from __future__ import annotations

import os
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from doctor.models.opened import workspace
from doctor.optimizing.job import Job
from doctor.optimizing.samples import is_calibrated
from matrix.jobs import Reply, Request
from probes.models import PERFECT
from probes.models.fidelity import Fidelity
from probes.outcome import ERROR

#: What ``probes.models.race`` opens.
Entrant = dict[str, Any]
#: A call's file, and the file with the original's outputs.
Pair = tuple[str, str]

#: Less than this is never a gain, however steady the clock.
_LEAST_GAIN = 0.05


class Failed(Exception):
    """One candidate did not build, load or run."""

    def __init__(self, status: str, message: str, entrant: Entrant | None = None) -> None:
        super().__init__(message)
        self.status, self.entrant = status, entrant


def value_of(reply: Reply, entrant: Entrant | None = None) -> Any:
    if reply.status == ERROR:
        raise RuntimeError(reply.message)
    if reply.status:
        raise Failed(reply.status, reply.message, entrant)
    return reply.value


class Pace(NamedTuple):
    milliseconds: float
    speedup: float = 1.0
    #: How far a round's own speed-up usually lies from the rounds' median, as a fraction of it.
    spread: float = 0.0
    #: Its best turn.
    best: float = 0.0
    beats_original: bool = False


def pace_of(times: Sequence[float], original: Sequence[float]) -> Pace:
    """By the lower quartiles, since other programs only ever add time. A gain must also show in the usual round."""
    ours, theirs = (sorted(turns)[len(turns) // 4] for turns in (times, original))
    ratios = [other / own for own, other in zip(times, original, strict=True)]
    usual = statistics.median(ratios)
    spread = statistics.median_high(abs(ratio / usual - 1) for ratio in ratios)
    beats = min(usual, theirs / ours) > 1 + max(2 * spread, _LEAST_GAIN)
    return Pace(ours, theirs / ours, spread, min(times), beats)


class Track:
    def __init__(self, job: Job, reference: str) -> None:
        """``reference`` is the prefix of the original's outputs: for the verification, the calibration and the odd."""
        self._job, samples = job, job.samples
        inputs = [*samples.verification, *samples.calibration, *samples.odd]
        pairs = [(call, f"{reference}.{number}.npz") for number, call in enumerate(inputs)]
        self.verification = pairs[: len(samples.verification)]
        self.everything = pairs[: len(inputs) - len(samples.odd)]
        #: Only those that the original takes.
        self.odd = [pair for pair in pairs[len(self.everything) :] if os.path.exists(pair[1])]

    def pairs_for(self, backend: str) -> list[Pair]:
        return self.verification if is_calibrated(backend) else self.everything

    def _ask(self, entrant: Entrant, name: str, label: str, **arguments: Any) -> Any:
        request = Request(entrant["runtime"], f"probes.models.race:{name}", arguments)
        return value_of(self._job.lab.submit([request], label)[0], entrant)

    def judge(self, entrant: Entrant, pairs: Sequence[Pair], hopeless_db: float = -PERFECT) -> Fidelity:
        arguments = {"pairs": pairs, "logits": self._job.logits, "hopeless_db": hopeless_db}
        return Fidelity(*self._ask(entrant, "judge", "Verifying", model=entrant, **arguments))

    def runs_as(self, entrant: Entrant, device: str, dtype: str) -> str | None:
        """What the runtime says stood in for the device or the dtype, if anything did."""
        place = {"backend": entrant["runtime"], "device": device, "dtype": dtype, "source": {"path": entrant["path"]}}
        arguments = {
            **place,
            "inputs": [self._job.samples.usual],
            "output": os.path.join(workspace(self._job.lab), "out"),
        }
        request = Request(entrant["runtime"], "probes.models.trial:run", arguments)
        return value_of(self._job.lab.submit([request], "Verifying")[0]).get("runs_as")

    def judge_script(self, runtime: str, script: str, pairs: Sequence[Pair] = ()) -> list[Fidelity]:
        """In a fresh process: on the verification's calls, and on the odd ones."""
        arguments = {"script": script, "groups": [pairs or self.verification, self.odd], "logits": self._job.logits}
        request = Request(runtime, "probes.models.race:judge_folder", arguments, fresh=True)
        return [Fidelity(*found) for found in value_of(self._job.lab.submit([request], "Verifying")[0])]

    def race(self, entrants: Sequence[Entrant], rounds: int) -> list[Pace]:
        """The first is the original. Each round begins with another, so that none always follows the same one."""
        times: list[list[float]] = [[] for _ in entrants]
        for start in range(rounds):
            for position in ((start + step) % len(entrants) for step in range(len(entrants))):
                entrant = entrants[position]
                times[position].append(
                    self._ask(entrant, "turn", "Timing", model=entrant, call=self._job.samples.usual)
                )
        return [pace_of(own, times[0]) for own in times]

    def close(self, entrant: Entrant) -> None:
        self._job.lab.submit([Request(entrant["runtime"], "probes.models.race:close", {"models": [entrant]})], "Timing")
