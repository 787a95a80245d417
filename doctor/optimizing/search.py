"""Build and judge each planned path, and rescue one that is good enough to win and misses the gate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from doctor.checking.bench import Target
from doctor.checking.reference import home_of
from doctor.optimizing.builder import Builder, discard, runtime_of
from doctor.optimizing.candidate import Candidate
from doctor.optimizing.job import Job
from doctor.optimizing.plan import Plan, Planned
from doctor.optimizing.track import Entrant, Failed, Track
from doctor.optimizing.ways import SAFE_FLOAT16, Step, Way
from doctor.report import Path
from doctor.wording import gist, size
from probes.backends import BACKENDS
from probes.models.fidelity import Fidelity
from probes.outcome import EMULATED, OK, SKIPPED, UNSUPPORTED, WRONG, works

_DUEL_ROUNDS = 3
#: So far under the gate after the first few calls, the others are spared.
_HOPELESS_DB = 6
_ODD_SLACK_DB = {"float16": 20, "bfloat16": 20}
#: A path that is far too slow to win is verified only for this long.
_LOSERS_MILLISECONDS = 3000


class Search:
    def __init__(self, job: Job, plan: Plan, track: Track, builder: Builder) -> None:
        self._job, self._plan, self._track, self._builder = job, plan, track, builder
        self._bases: dict[Target, Candidate] = {}
        self.found: list[Candidate] = []
        #: The original as it is timed. It stays open.
        self.original: Entrant | None = None
        if job.model.source["format"] == "torch":
            self.original = {"runtime": "torch", "source": job.model.source, "settings": {"threads": builder.threads}}

    def miss(self, path: Path, found: Fidelity, odd: Fidelity) -> str:
        """Why it does not pass. A figure within its own error of the gate would miss it on other inputs."""
        gate = self._job.goal.gate
        # One odd call says enough of a conversion, and little of int8, whose float model has passed it.
        slack_db = _HOPELESS_DB if path.dtype == self._job.model.dtype else _ODD_SLACK_DB.get(path.dtype, math.inf)
        if odd.fault or odd.snr_db < min(gate.snr_db, found.snr_db - slack_db):
            return gate.miss(found) or f"at another size or padding, {odd.describe()}"
        close = found.snr_db - found.error_db < gate.snr_db
        return gate.miss(found) or f"within its error (±{found.error_db:.1f}) of {gate.snr_db:g} dB" * close

    def _could_win(self, candidate: Candidate, by: float = 1.0) -> bool:
        rivals = [other for other in self.found if other.passes]
        if self._job.goal.aim == "size":
            return all(candidate.size < other.size for other in rivals)
        return all(by * candidate.milliseconds < other.milliseconds for other in rivals)

    def _measure(self, candidate: Candidate) -> None:
        track, entrant = self._track, candidate.entrant
        path = candidate.path
        # A runtime may hand what the device lacks to another, and not say so.
        if path.device != "cpu" and "onnx" in BACKENDS[path.backend].opens:
            runs_as = track.runs_as(entrant, path.device, path.dtype)
            if not works(EMULATED if runs_as else OK, runs_as, self._job.goal.native):
                raise Failed(UNSUPPORTED, f"it all runs as {runs_as}, not in {path.dtype} on {path.device}")
            candidate.path = path._replace(status=EMULATED, runs_as=runs_as) if runs_as else path
        candidate.pace = track.race([self.original, entrant] if self.original else [entrant], _DUEL_ROUNDS)[-1]
        few = max(int(_LOSERS_MILLISECONDS / candidate.pace.milliseconds), 1)
        pairs = track.pairs_for(path.backend)[: None if self._could_win(candidate, by=0.8) else few]
        candidate.fidelity = found = track.judge(entrant, pairs, self._job.goal.gate.snr_db - _HOPELESS_DB)
        try:
            odd = found if self._job.goal.gate.miss(found) else track.judge(entrant, track.odd)
        except Failed as failure:
            raise Failed(failure.status, f"it fails at another size: {gist(str(failure))}") from None
        if reason := self.miss(candidate.path, found, odd):
            candidate.fail(WRONG, reason)

    def _tried(self, candidate: Candidate) -> Candidate:
        planned = candidate.path.status
        if candidate.entrant:
            try:
                self._measure(candidate)
            except Failed as failure:
                candidate.fail(failure.status, gist(str(failure), 160))
            self._track.close(candidate.entrant)
            if candidate.path.status in (UNSUPPORTED, WRONG) and candidate.entrant["settings"].get("usual_shapes"):  # fixing its size may be the cause
                candidate.entrant["settings"]["usual_shapes"] = None
                return self._tried(candidate.fail(planned, ""))
        shown = candidate.reported()
        figures = f"{candidate.speedup:.2f}x, {size(candidate.size)}, {shown.snr_db} dB" * (shown.snr_db is not None)
        self._job.say(f"{shown.id}: {'; '.join(filter(None, (figures, shown.reason)))}")
        return candidate

    def _by_any_route(self, path: Path, like: Sequence[str] | None = None) -> Candidate:
        """Where a backend has a converter of its own, the first two routes give other graphs, so both are timed."""
        compares = self._job.goal.aim == "speed" and "convert" in BACKENDS[path.backend].offers
        tried: list[Candidate] = []
        for candidate in self._builder.routes(path, like):
            tried.append(self._tried(candidate))
            if any(one.passes for one in tried) and len(tried) > compares:
                break
        if passing := [one for one in tried if one.passes]:
            return min(passing, key=lambda one: one.milliseconds)
        mended = self._builder.repaired(path) if "onnx" in BACKENDS[path.backend].opens else None
        if mended and (self._tried(mended).passes or self._job.model.graph):
            return mended
        return next((one for one in tried if one.fidelity), tried[0])

    def base(self, backend: str, device: str) -> Candidate:
        """The model in its own precision on that runtime."""
        target = Target(runtime_of(backend), device, self._job.model.dtype)
        if target not in self._bases:
            self._bases[target] = found = self._by_any_route(Path(*target, OK))
            if not self.original and found.passes:
                self.original = found.entrant
        return self._bases[target]

    def _precisions(self, path: Path) -> list[str]:
        """What is not quantized runs in the device's own default, if that is narrower and real, or else in float32."""
        runtime = runtime_of(path.backend)
        device = self._job.lab.backend(runtime).device(path.device)
        default = device.default_dtype if device and path.dtype == "int8" else ""
        return (
            [default, "float32"] if default and self._plan.computes_in(Target(runtime, path.device, default)) else [""]
        )

    def _at_step(self, way: Way, path: Path, base: Candidate, step: Step) -> Candidate:
        file = self._builder.derived(way, base, step.options)
        for dtype in self._precisions(path):
            steps = [*base.steps, step.summary, f"the rest in {dtype}" * (dtype not in ("", "float32"))]
            built = replace(self._builder.at(path, file, dtype), steps=list(filter(None, steps)), repairs=base.repairs)
            if self._tried(built).passes:
                break
        return built

    def _climb(self, way: Way, path: Path, base: Candidate) -> Iterator[Candidate]:
        """Weights of 7 bits cannot saturate, and those of 8 are finer. They are as fast, so step one tries both."""
        steps = list(way.steps(self._builder.layers(way, base))) if way.steps else [Step()]
        widths = [True, False] if way.activations and self._plan.saturates(path.device) else [False]
        for step in steps:
            reached = {}
            for seven in widths:
                summary = ", ".join(filter(None, ("7-bit weights" * seven, step.summary)))
                options = {**step.options, **({"seven_bits": seven} if way.activations else {})}
                candidate = self._at_step(way, path, base, Step(summary, options))
                reached[seven] = candidate.fidelity.snr_db if candidate.fidelity else 0
                yield candidate
            widths = [max(reached, key=reached.__getitem__)]

    def _rescued(self, way: Way, path: Path, base: Candidate) -> Candidate:
        tried: list[Candidate] = []
        for candidate in self._climb(way, path, base):
            if candidate.passes:
                return candidate
            discard(candidate)
            tried.append(candidate)
            if candidate.path.status != WRONG or not self._could_win(candidate, by=0.95):
                break
        if not tried:
            return Candidate(path).fail(SKIPPED, "the model has no layer that it would quantize")
        return max(tried, key=lambda one: one.fidelity.snr_db if one.fidelity else -float("inf"))

    def _of(self, planned: Planned) -> Candidate:
        way, path = planned
        if way.dtype == "float32":
            return self.base(path.backend, path.device)
        if way.direct and way.backend == "torch":  # a form that is wrong in float32 is no better in fewer bits
            full = self.base("torch", "cpu")
            return (
                self._by_any_route(path, full.steps)
                if full.passes
                else Candidate(path).fail(SKIPPED, "it fails in float32")
            )
        if way.direct:
            return self._by_any_route(path)
        # An NPU has no float32, so its models come from the CPU's.
        base = next((one for device in (path.device, "cpu") if (one := self.base(way.backend, device)).entrant), None)
        if base is None or base.fidelity is None:
            return Candidate(path).fail(SKIPPED, f"{runtime_of(way.backend)} does not run the model in float32")
        if not base.passes:
            return Candidate(path).fail(SKIPPED, f"{base.path.id} is already {base.path.status}")
        if way.job == SAFE_FLOAT16:
            half = self._builder.repaired(path, base.entrant["path"])
            assert half
            return self._tried(replace(half, steps=base.steps, repairs={**base.repairs, **half.repairs}))
        if not way.job:
            same = self._builder.at(path, base.entrant["path"])
            return self._tried(replace(same, steps=base.steps, repairs=base.repairs))
        return self._rescued(way, path, base)

    def run(self, planned: list[Planned]) -> None:
        home = home_of(self._job.model)
        if not self.original and not self._job.lab.backend(home.backend).why_unavailable(home.device):
            self.base(home.backend, home.device)
        for entry in planned:
            try:
                self.found.append(self._of(entry))
            except Failed as failure:
                self.found.append(self._tried(Candidate(entry.path).fail(failure.status, gist(str(failure), 160))))

    def is_original(self, candidate: Candidate) -> bool:
        eager = self._job.model.source["format"] == "torch"
        return candidate.path[:3] == home_of(self._job.model) if eager else candidate.entrant is self.original
