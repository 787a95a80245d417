"""Convert a model with as many dynamic axes as the converter gets right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from doctor.checking import forms
from doctor.checking.faults import Fault
from doctor.models import inputs
from doctor.models.opened import workspace
from doctor.optimizing.job import Job
from doctor.optimizing.original import track_for
from doctor.optimizing.track import Failed, Track
from doctor.palettizing.package import Package, ask
from doctor.wording import gist, listed
from probes.backends.coreml import axes
from probes.models.fidelity import Fidelity
from probes.outcome import UNSUPPORTED, WRONG

_TITLE = "Core ML"
#: A package in float16 has some 60 dB. At another size it may have this much less, and need never have more than the
#: cap. After softmax the dB differ far more from call to call, so logits have only the floor.
_LEEWAY_DB, _CAP_DB, _FLOOR_DB = 15.0, 35.0, 20.0


class NotConverted(Failed):
    def __init__(self, status: str, faults: Sequence[Fault]) -> None:
        super().__init__(status, faults[0].detail)
        self.faults = faults


class Converted(NamedTuple):
    #: Its model has the axes that the package has, and its samples are those that fit them.
    job: Job
    track: Track
    package: Package
    dtype: str
    workarounds: Mapping[str, Sequence[str]]
    notes: Sequence[str]
    #: None if it cannot be replayed, and then ``unmeasured`` says why.
    fidelity: Fidelity | None
    unmeasured: str = ""


class Converter:
    def __init__(self, job: Job, dtype: str, target: int) -> None:
        self._job, self._dtype, self._target = job, dtype, target
        samples = job.samples
        every = (*samples.verification, *samples.calibration, *samples.odd)
        self._sizes = {call: axes.sizes(job.model.inputs, call) for call in every}
        self._usual, self._limits = self._sizes[samples.usual], axes.limits(self._sizes.values())

    def _choices(self) -> Iterator[list[str]]:
        """The axes to keep: all, then those on which the user's calls differ and the batch, and so down to none."""
        own = [self._sizes[call] for call in (*self._job.samples.verification, *self._job.samples.calibration)]
        varying = {name for name, size in self._usual.items() if any(sizes[name] != size for sizes in own)}
        sets = (self._usual, {*varying, axes.BATCH}, varying, {axes.BATCH}, ())
        return map(list, dict.fromkeys(tuple(name for name in self._usual if name in kept) for kept in sets))

    def _narrowed(self, kept: Sequence[str]) -> Job:
        job, fixed = self._job, {name: size for name, size in self._usual.items() if name not in kept}
        if not fixed:
            return job

        def fitting(paths: Sequence[str]) -> list[str]:
            return [path for path in paths if fixed.items() <= self._sizes[path].items()]

        ports = [port._replace(dims=[fixed.get(str(dim), dim) for dim in port.dims or ()]) for port in job.model.inputs]
        model, samples = job.model._replace(inputs=ports), job.samples
        odd = [*fitting(samples.odd), *inputs.gather(job.lab, model, samples.usual).paths[1:]]
        samples = samples._replace(calibration=fitting(samples.calibration), verification=fitting(samples.verification))
        return job._replace(model=model, samples=samples._replace(odd=odd))

    def _notes(self, kept: Sequence[str], job: Job, why: str) -> Iterator[str]:
        if kept:
            yield f"Dynamic axes: {', '.join(f'{name} (1 to {self._limits[name]})' for name in kept)}."
        if fixed := [f"{name} at {size}" for name, size in self._usual.items() if name not in kept]:
            yield f"The package fixes {listed(fixed)}. With more axes dynamic: {gist(why, 160)}"
        if (left := len(job.samples.verification)) < (before := len(self._job.samples.verification)):
            yield f"Only {left} of the {before} calls to verify on have that size, and the others were left out."

    def _judged(self, converted: Converted) -> Converted:
        """A trace may have taken one size for granted. Then the package is right at that size alone."""
        job, track, package = converted[:3]
        usual = [pair for pair in track.verification if pair[0] == job.samples.usual]
        try:
            at_usual = package.replayed(job.lab, usual, job.logits).snr_db
        except Failed as failure:
            return converted._replace(unmeasured=gist(str(failure), 160))
        has_logits = job.logits or "logits" in package.outputs
        least = _FLOOR_DB if has_logits else max(min(at_usual - _LEEWAY_DB, _CAP_DB), _FLOOR_DB)
        odd = package.replayed(job.lab, track.odd, job.logits)
        found = package.replayed(job.lab, track.verification, job.logits)
        dynamic = any(port.is_dynamic for port in job.model.inputs)
        for one in (found, odd):
            if one.fault or (dynamic and one.snr_db < least):
                raise Failed(WRONG, f"{one.describe()}{' at another size or padding' * (one is odd)}.")
        return converted._replace(fidelity=found)

    def _with(self, kept: Sequence[str], why: str) -> Converted:
        whole = self._job
        whole.say(f"converting to {self._dtype}" + (f", with {listed(kept)} dynamic" if kept else ", at one size"))
        arguments = {"source": whole.model.source, "call": whole.samples.usual, "folder": workspace(whole.lab)}
        options = {"dtype": self._dtype, "limits": {name: self._limits[name] for name in kept}, "target": self._target}
        made = ask(whole.lab, "converting:convert", "Converting", **arguments, **options)
        if "message" in made:
            raise NotConverted(UNSUPPORTED, forms.faults_of(made, _TITLE))
        job = self._narrowed(kept)
        package, notes = Package(made["path"], made["inputs"], made["outputs"]), list(self._notes(kept, job, why))
        return self._judged(Converted(job, track_for(job)[0], package, self._dtype, made["workarounds"], notes, None))

    def run(self) -> Converted:
        """Raises ``NotConverted`` with the faults of the last try, which asks the least of the converter."""
        why, unmeasured = "", None
        for kept in self._choices():
            try:
                converted = self._with(kept, why)
            except NotConverted as failure:
                last = failure
            except Failed as failure:
                kind = "inaccurate" if failure.status == WRONG else "conversion-fails"
                last = NotConverted(failure.status, [Fault(kind, detail=str(failure), target=_TITLE)])
            else:
                if converted.fidelity:
                    return converted
                why, unmeasured = converted.unmeasured, unmeasured or converted
                continue
            why = f"{last.faults[0].label}: {last}".removeprefix(": ")
            if last.status not in (UNSUPPORTED, WRONG) or last.faults[0].kind == "converter-lacks-op":
                break
        if unmeasured:
            return unmeasured
        raise last
