"""Try a model on one path, and say how it fared."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from doctor.checking import culprits, values
from doctor.checking.bench import Bench, Target, Trial
from doctor.checking.faults import KINDS, Fault
from doctor.checking.forms import Form, Forms
from doctor.checking.reference import home_of, reference
from doctor.checking.scales import rounded_scales
from doctor.models.opened import Opened
from doctor.report import Path
from doctor.wording import count, gist, some
from probes.backends import BACKENDS
from probes.dtypes import HALVES
from probes.models import PERFECT, calls
from probes.outcome import EMULATED, FAILURES, OK, UNSUPPORTED, UNVERIFIED, WRONG

#: The least dB against the original: for a path in full precision, and for one that gives some up.
EXACT_DB, LOSSY_DB = 40.0, 20.0
#: In a quantized model a last-bit difference flips roundings, so two right runtimes differ by its whole noise.
#: Made-up inputs say as little of a lower precision: on noise, many classes are all but tied.
_NOISY_DB = 10.0
_INCIDENTS = {"no-kernel": "no-kernel", "overflow": "float16-overflow", "fails": "run-failure"}


class Verdict(NamedTuple):
    path: Path
    #: What blocks the path, and what is only worth a warning.
    faults: Sequence[Fault] = ()
    warnings: Sequence[Fault] = ()


def least_db(original: Opened, dtype: str) -> float:
    if original.dtype == "int8":
        return _NOISY_DB
    types = original.graph.typing.of.values() if original.graph else ()
    narrow = dtype not in ("float32", "float64") or any(not set(HALVES).isdisjoint(node.outputs) for node in types)
    return LOSSY_DB if narrow else EXACT_DB


def _blocked(target: Target, status: str, faults: Sequence[Fault], snr_db: float | None = None) -> Verdict:
    nodes = {fault.label for fault in faults if fault.label}
    kinds = [kind.replace("-", " ") for kind in KINDS if any(fault.kind == kind for fault in faults)]
    reason = some(kinds, 2) + (f" in {count(len(nodes), 'node')}" if nodes else f": {gist(faults[0].detail, 90)}")
    return Verdict(Path(*target, status, reason, snr_db=snr_db), faults)


class Attempts:
    def __init__(self, bench: Bench, model: Opened, thorough: bool) -> None:
        """``thorough`` is for a dtype that was asked for by name."""
        self._thorough = thorough
        self._bench = bench
        self._model = model
        self.forms = Forms(bench, model)
        self._values: dict[str, values.Values] = {}

    def _values_of(self, model: Opened) -> values.Values:
        if model.source["path"] not in self._values:
            self._values[model.source["path"]] = values.evaluate(self._bench, model, ranges=True)
        return self._values[model.source["path"]]

    @cached_property
    def _reference(self) -> str:
        """The prefix of the original's outputs. Empty if there are none to trust."""
        graph = self._model.graph
        return "" if graph and graph.is_random else reference(self._bench, self._model, as_meant=False).outputs

    def _scan(self, target: Target) -> list[Fault]:
        arguments = {
            "source": self._model.source,
            "device": target.device,
            "dtype": target.dtype,
            "inputs": self._bench.calls.paths[:2],
        }
        incidents = (
            self._bench.job(target.backend, "probes.backends.torch.models:scan", self._model, **arguments).value or ()
        )
        return [
            Fault(
                _INCIDENTS[kind],
                "",
                f"{module} ({op})",
                f"{op} in {target.dtype}",
                message,
                "" if kind == "overflow" else target.title,
                works_as or None,
            )
            for kind, module, op, message, works_as in incidents
        ]

    def _why_it_fails(self, model: Opened, target: Target, trial: Trial) -> list[Fault]:
        if model.graph:
            return culprits.diagnose(self._bench, model, target, trial).faults
        found = self._scan(target) if model.source["format"] == "torch" and trial.loaded else []
        resized_only = all(map(self._bench.calls.is_resized, trial.failed))
        dynamic = any(port.is_dynamic for port in model.inputs)
        frozen = resized_only or (dynamic and bool(culprits.MISFIT.search(trial.message)))
        named = gist(trial.message, 2000).partition("with name '")[2].partition("'")[0]
        kind, where = ("frozen-size", "") if frozen else ("model-fails", target.title)
        return found or [Fault(kind, label=named, detail=trial.message, target=where)]

    def _breaking(self, model: Opened, kind: str) -> list[Fault]:
        assert model.graph
        found = [name for name, seen in self._values_of(model).ranges.items() if seen.breaks]
        return [
            culprits.blame(model.graph, kind, name, "it gives NaN or infinity from finite values") for name in found
        ]

    def _warnings(self, model: Opened, target: Target, trial: Trial) -> list[Fault]:
        warnings = [Fault("cpu-fallback", name, name, target=target.title) for name in trial.on_cpu]
        if not model.graph:
            return warnings
        warnings += rounded_scales(model.graph)
        outputs = calls.load(f"{trial.outputs}.0.npz").values()
        if not all(np.isfinite(output).all() for output in outputs if output.dtype.kind == "f"):
            return warnings + self._breaking(model, "float16-overflow" if model.dtype == "float16" else "not-finite")
        hidden = model.dtype == "float16" and trial.runs_as == "float32" and not model.graph.is_random
        if (
            hidden
            and (true := self._values_of(model)).exact
            and self._bench.compare(trial.outputs, true.outputs).snr_db < LOSSY_DB
        ):
            return warnings + self._breaking(model, "float16-overflow")
        return warnings

    def _judged(self, form: Form, target: Target, outputs: str, runs_as: str | None) -> Verdict:
        """A path that ran: are its results the original's?"""
        snr_db = None
        if (form.model is not self._model or target != home_of(self._model)) and self._reference:
            found = self._bench.compare(self._reference, outputs)
            snr_db = round(found.snr_db, 1)
            on_noise = self._bench.calls.made_up and target.dtype != self._model.dtype
            if found.snr_db < (_NOISY_DB if on_noise else least_db(self._model, target.dtype)):
                overflows = self._scan(target) if form.model and form.model.source["format"] == "torch" else []
                return _blocked(
                    target,
                    WRONG,
                    overflows
                    or [Fault("inaccurate", detail=f"In {target.dtype}, {found.describe()}.", target=target.title)],
                    snr_db,
                )
        closeness = "" if snr_db is None else "same results" if snr_db >= PERFECT else f"{snr_db:.0f} dB"
        where = "runs on the CPU" if runs_as == "cpu" else runs_as and f"runs in {runs_as}"
        if runs_as and target.dtype == "float16" and form.model and not form.model.graph:
            where = f"{where}, so overflow was not judged"
        return Verdict(
            Path(
                *target,
                EMULATED if runs_as else OK,
                ", ".join(filter(None, (form.route, where, closeness))),
                runs_as,
                snr_db=snr_db,
            )
        )

    def _code(self, form: Form, target: Target) -> str:
        """Only a file that the user has, or that the form's own code makes, can be loaded."""
        assert form.model
        if form.model is not self._model and not form.code:
            return ""
        info = self._bench.lab.backend(target.backend)
        return form.code + str(
            BACKENDS[target.backend]
            .part("usage")
            .code(form.model.name, info.device(target.device), target.dtype, info.version)
        )

    def _retyped(self, form: Form, target: Target, runs_as: str | None) -> Verdict:
        """float16 where the graph must say so: each node runs as it would in the converted model."""
        assert form.model and form.model.graph
        outputs = self._bench.new_prefix()
        faults = culprits.sweep(
            self._bench, form.model, target, halvable=values.halvable(form.model.graph), output=outputs
        ).faults
        if faults:
            return _blocked(target, UNSUPPORTED, faults)
        return self._judged(
            form._replace(route=", ".join(filter(None, (form.route, "once converted")))), target, outputs, runs_as
        )

    def _in_form(self, form: Form, target: Target, predicted: str | None) -> Verdict:
        if form.model is None:
            return _blocked(target, form.status, form.faults)
        model, spec = form.model, BACKENDS[target.backend]
        narrowed = target.dtype != model.dtype
        hazards = (
            list(values.float16_hazards(model.graph, self._values_of(model).ranges))
            if model.graph and narrowed and target.dtype == "float16"
            else []
        )
        # A graph that has yet to be converted must first run as it is.
        converting = narrowed and (target.dtype == "int8" or "retype" in spec.offers)
        first = Target(
            spec.needs[0] if spec.only_quantized and converting else target.backend,
            target.device,
            model.dtype if converting else target.dtype,
        )
        trial = self._bench.trial(model, first)
        if trial.status == UNVERIFIED:
            mended = f" with {count(len(form.workarounds), 'workaround')} of `doctor optimize`" * bool(form.workarounds)
            listed = {"workarounds": list(form.workarounds)}
            return Verdict(Path(*target, UNVERIFIED, f"converts{mended}, and cannot be run here", measured=listed))
        if trial.status:
            faults = (
                self._why_it_fails(model, first, trial)
                if trial.status in FAILURES
                else [Fault("model-fails", detail=trial.message, target=first.title)]
            )
            return _blocked(target, trial.status, [*faults, *hazards])
        if self._thorough and model.source["format"] == "torch" and target.dtype == "float16":
            hazards = self._scan(target)  # a later op may hide an overflow from the outputs
        if hazards:
            return _blocked(target, WRONG, hazards)
        if converting:
            return (
                self._in_form(self.forms.quantized(model, target), target, None)
                if target.dtype == "int8"
                else self._retyped(form, target, predicted)
            )
        verdict = self._judged(form, target, trial.outputs, trial.runs_as)
        path = (
            verdict.path
            if verdict.faults
            else verdict.path._replace(milliseconds=trial.milliseconds, code=self._code(form, target))
        )
        return Verdict(path, verdict.faults, self._warnings(model, target, trial))

    def run(self, target: Target, predicted: str | None = None) -> Verdict:
        """The first form that works decides. If none does, a failure that names nodes does, the backend's own first."""
        failures = []
        for form in self.forms.of(target):
            verdict = self._in_form(form, target, predicted)
            if not verdict.faults:
                return verdict
            failures.append(verdict)
            if form.model and target.dtype != form.model.dtype and verdict.path.status == WRONG:
                break  # the precision is to blame, and another route has the same
        own = [
            verdict
            for verdict in failures
            if any(fault.target == BACKENDS[target.backend].title and fault.label for fault in verdict.faults)
        ]
        return next(
            iter(own or [verdict for verdict in failures if any(fault.label for fault in verdict.faults)] or failures)
        )
