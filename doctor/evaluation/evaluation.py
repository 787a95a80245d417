"""A candidate, and how it fared."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from doctor.diagnosis.faults import summarize
from doctor.diagnosis.slowdowns import Slowdown
from doctor.evaluation import scores
from doctor.evaluation.benchmark import Timing
from doctor.evaluation.criteria import Miss
from doctor.evaluation.trials import Run
from doctor.models.model import Model
from doctor.report import Path
from doctor.wording import count, listed, literal, place
from matrix import atlas
from matrix.session import Session
from probes.api.errors import BackendError
from probes.api.faults import Fault
from probes.api.models import Quantization, Target, TensorSpec
from probes.api.outcome import ELSEWHERE, RIGHT, Status, works
from probes.api.recipes import Quantizer, Recipe
from probes.api.tasks import Score
from probes.api.trials import PERFECT, Corner, Fidelity, ServingStats
from probes.backends import BACKENDS


class Candidate(NamedTuple):
    """A chain of recipes, and the target on which their result is to run."""

    target: Target
    recipes: tuple[Recipe, ...] = ()
    #: The runtime may compile it for the size that all the samples have.
    for_usual_size: bool = False
    #: The model's inputs with fewer dynamic axes, if some are given up.
    inputs: tuple[TensorSpec, ...] | None = None
    #: The runtime's graph passes that stay off.
    disabled_passes: tuple[str, ...] = ()

    def then(self, target: Target, *recipes: Recipe) -> Candidate:
        """For another target, with further recipes."""
        return self._replace(target=target, recipes=(*self.recipes, *recipes), for_usual_size=False)


def size_of(folder: str) -> int:
    return sum(os.path.getsize(os.path.join(root, name)) for root, _, names in os.walk(folder) for name in names)


def path_for(target: Target, status: Status, reason: str = "") -> Path:
    """Where a backend has one way to int8, that way needs no name."""
    has_several = len(BACKENDS[target.backend].quantizers()) > 1
    is_named = has_several or target.quantization in (Quantization.WEIGHTS, Quantization.DYNAMIC)
    variant = target.quantization.value if target.quantization and is_named else target.tuning
    return Path(target.backend, target.device, target.dtype, status, reason, variant=variant)


def usage_code(session: Session, target: Target, file: str) -> str:
    """Lines of Python that load that file on the target."""
    info, (imports, expression) = session.backend(target.backend), literal(file)
    device = info.device(target.device)
    assert device
    code = BACKENDS[target.backend].usage(expression, device, target.dtype, atlas.parse_version(info.version))
    if session.settings.custom_ops and expression in code:
        return ""  # those lines would not load them
    return imports + code if expression in code else code


@dataclass(eq=False)
class Evaluation:
    """What building, running and judging a candidate showed. Its sentences are made last, and never read back."""

    candidate: Candidate
    status: Status = Status.OK
    #: What was built, and its run. Each is None if it did not come to that.
    model: Model | None = None
    run: Run | None = None
    error: BackendError | None = None
    #: What blocks the path, and what is only worth a warning.
    faults: Sequence[Fault] = ()
    warnings: list[Fault] = field(default_factory=list)
    #: Why it was rejected or not measured, where its faults do not say it best.
    remark: str = ""
    fidelity: Fidelity | None = None
    #: The task's metrics, the one to gate on first.
    scores: Sequence[Score] = ()
    miss: Miss | None = None
    #: It failed in a way that fewer dynamic axes may cure.
    may_need_fixed_axes: bool = False
    #: The dynamic axes that were given up for it.
    fixed_axes: Sequence[str] = ()
    #: The inputs on which it is wrong, and which its folder does not take.
    refuses: Sequence[Corner] = ()
    runs_as: str | None = None
    timing: Timing | None = None
    #: For a lower precision that is no faster than float32.
    slowdown: Slowdown | None = None
    #: For a result that was written.
    serving: ServingStats | None = None
    is_serving_spoilt: bool = False
    on_stored_samples: Fidelity | None = None
    #: For a generative result: what it writes by itself, and how soon.
    generated: Mapping[str, Any] | None = None
    #: Other programs took the cores. Unless it was then timed by CPU time, its timing is spoilt, and not shown.
    is_machine_busy: bool = False
    is_timing_spoilt: bool = False
    #: Of the files that were built, in bytes.
    size: int = 0
    #: No float16 graph was built: its nodes ran one at a time, as they would in one.
    simulated: bool = False
    explained: bool = False

    @property
    def target(self) -> Target:
        return self.candidate.target

    @property
    def is_right(self) -> bool:
        return self.status in RIGHT

    def works(self, native: bool) -> bool:
        return works(self.status, self.runs_as, native)

    def cost(self, by_size: bool) -> float:
        """Its bytes, or the milliseconds of its best turn."""
        return self.size if by_size else self.timing.best if self.timing else math.inf

    def fail(self, status: Status, faults: Sequence[Fault] = (), remark: str = "") -> Evaluation:
        self.status, self.faults, self.remark = status, faults, remark
        return self

    def steps(self) -> list[str]:
        """How it was made."""
        steps = [recipe.describe() for recipe in self.candidate.recipes]
        if self.target.float_dtype != "float32":
            steps.append(f"the rest in {self.target.float_dtype}")
        if self.fixed_axes:
            steps.append(f"{listed(self.fixed_axes)} fixed")
        if self.candidate.disabled_passes:
            steps.append(f"{listed(self.candidate.disabled_passes)} off")
        if self.simulated:
            steps.append("once converted")
        return list(dict.fromkeys(filter(None, steps)))

    def _reason(self) -> str:
        if self.remark or self.faults:
            return self.remark or summarize(self.faults)
        if self.runs_as:
            return f"runs on {place(self.runs_as)}" if self.runs_as in ELSEWHERE else f"runs in {self.runs_as}"
        return ""

    def path(self) -> Path:
        return path_for(self.target, self.status, self._reason())._replace(
            runs_as=self.runs_as,
            milliseconds=float(f"{self.timing.milliseconds:.4g}")
            if self.timing and not self.is_timing_spoilt
            else None,
            snr_db=round(self.fidelity.snr_db, 1) if self.fidelity and self.fidelity.calls else None,
            metrics=scores.to_json(self.scores),
        )

    def checked_path(self, session: Session, example: Mapping[str, Sequence[int]]) -> Path:
        """As ``check`` reports it. Only a file that the user has, or that code of theirs makes, comes with code.

        ``example`` has the shapes of the typical call.
        """
        path, model = self.path(), self.model
        if not (self.is_right and model):
            return path
        closeness = "" if path.snr_db is None else "same results" if path.snr_db >= PERFECT else f"{path.snr_db:.0f} dB"
        if self.status is Status.UNVERIFIED:
            mended = f" with {count(len(model.changes), 'workaround')} of `doctor optimize`" if model.changes else ""
            fixed = f" with {listed(self.fixed_axes)} fixed" if self.fixed_axes else ""
            reason = f"converts{fixed}{mended}, and cannot be run here" + (
                f"; replayed: {closeness}" if closeness else ""
            )
            return path._replace(reason=reason, measured={"workarounds": list(model.changes)})
        path = path._replace(
            reason=", ".join(filter(None, (scores.headline(self.scores), *self.steps(), path.reason, closeness)))
        )
        if model.generation and self.candidate.recipes:  # no few lines would export it with its cache
            return path
        making = [recipe.code(model.inputs, model.outputs, example) for recipe in self.candidate.recipes]
        if self.simulated or not all(making) or (making and not model.behaviour.is_plain):
            return path
        file = "model.onnx" if making else model.name
        return path._replace(code="".join(making) + usage_code(session, self.target, file))

    def measured_path(self, remark: str = "") -> Path:
        """With every figure that ``optimize`` reports. ``remark`` stands where there is no other reason."""
        path, fidelity, timing = self.path(), self.fidelity, None if self.is_timing_spoilt else self.timing
        measured: dict[str, Any] = {
            "speedup": timing and round(timing.speedup, 3),
            "spread": timing and round(timing.spread, 3),
            "size_bytes": self.size or None,
            "snr_error_db": fidelity and round(fidelity.error_db, 1),
            "agreement": fidelity and fidelity.agreement and round(fidelity.agreement, 4),
            "equal": fidelity and fidelity.equal and round(fidelity.equal, 4),
            "verified_calls": fidelity and fidelity.calls,
            "steps": self.steps(),
        }
        kept = [name for recipe in self.candidate.recipes if isinstance(recipe, Quantizer) for name in recipe.keep]
        if kept:
            measured["int8_layers" if self.target.dtype == "int4" else "float_layers"] = kept
        if self.generated:
            measured["generation"] = self.generated
        if stored := self.on_stored_samples:
            measured["samples_snr_db"] = round(stored.judged_db, 1)
            measured["samples_equal"] = stored.equal and round(stored.equal, 4)
        if self.slowdown:
            measured["why_slower"] = self.slowdown._asdict()
        if self.serving:
            times = {} if self.is_serving_spoilt else self.serving._asdict()
            measured.update({name: float(f"{times[name]:.4g}") for name in times if name.endswith("_ms")})
            measured["peak_bytes"] = self.serving.peak_bytes
        no_gain = self.slowdown and f"no gain over float32, as {self.slowdown.detail}"
        reason = "; ".join(filter(None, (path.reason or remark, ", ".join(self.steps()), no_gain)))
        return path._replace(reason=reason, measured=measured)
