"""Make the files of candidates, with each backend's own tools."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from doctor.checking.bench import Bench, Target
from doctor.checking.forms import Form, Forms, own_copy
from doctor.models.inputs import Calls
from doctor.models.opened import open_onnx, workspace
from doctor.optimizing.candidate import Candidate, size_of
from doctor.optimizing.job import Job
from doctor.optimizing.plan import tool_of
from doctor.optimizing.track import Failed, value_of
from doctor.optimizing.ways import Layers, Way
from doctor.report import Path
from doctor.wording import gist, some
from matrix import machine
from matrix.jobs import Request
from probes.backends import BACKENDS
from probes.models import calls
from probes.outcome import UNAVAILABLE, UNSUPPORTED

AS_CODE = "saved as its own code and weights"
_TORCH_FORMS = {"trace": "", "program": "saved with torch.export", "code": AS_CODE}
#: A repair evaluates the model node by node, so it gets only so many calls.
_REPAIR_CALLS = 8


def runtime_of(backend: str) -> str:
    """A quantizer's results run on the backend that it needs."""
    spec = BACKENDS[backend]
    return backend if "float32" in spec.dtypes else spec.needs[0]


class Builder:
    def __init__(self, job: Job, outputs: list[str], odd: list[str]) -> None:
        """``odd`` are the odd calls that the original takes."""
        self._job, self._lab, self._outputs = job, job.lab, outputs
        self.threads = machine.threads()
        inputs = [job.samples.usual, *job.samples.verification[: _REPAIR_CALLS - 1]]
        self._bench = Bench(job.lab, Calls([*inputs, *odd], job.samples.made_up, len(odd), ""), job.logits)
        self._forms = Forms(self._bench, job.model)

    @cached_property
    def _usual_shapes(self) -> dict[str, list[int]] | None:
        """If all calls have one size, and the model takes others too."""
        shapes = (
            {name: list(values.shape) for name, values in calls.load(path).items()}
            for path in self._job.samples.verification
        )
        first = next(shapes)
        dynamic = any(port.is_dynamic for port in self._job.model.inputs)
        return first if dynamic and all(other == first for other in shapes) else None

    def at(self, path: Path, file: str, dtype: str = "") -> Candidate:
        """The model in that file, on that path. ``dtype`` is the precision to run in, if not the path's own."""
        runtime, model = runtime_of(path.backend), self._job.model
        settings = (
            BACKENDS[runtime]
            .part("usage")
            .settings(
                self._lab.backend(runtime).device(path.device),
                dtype or path.runs_as or path.dtype,
                self.threads,
                usual_shapes=self._usual_shapes,
                inputs=[port.name for port in model.inputs],
                source=model.source,
            )
        )
        entrant = {"runtime": runtime, "path": file, "settings": settings, "outputs": self._outputs}
        return Candidate(path, entrant, size=size_of(os.path.dirname(file)))

    def _run(self, backend: str, job: str, **arguments: Any) -> Any:
        return value_of(self._lab.submit([Request(backend, f"probes.backends.{job}", arguments)], "Building")[0])

    def _made(self, backend: str, job: str, source: Mapping[str, Any], inputs: list[str], **options: Any) -> str:
        return str(
            self._run(backend, job, source=source, inputs=inputs, folder=workspace(self._lab), **options)["path"]
        )

    def _in_torch(self, path: Path, form: str) -> Candidate:
        options = {"device": path.device, "dtype": path.dtype, "form": form}
        file = self._made("torch", "torch.saving:save", self._job.model.source, self._bench.calls.paths, **options)
        return replace(self.at(path, file), steps=list(filter(None, [_TORCH_FORMS[form]])))

    def _in_form(self, path: Path, form: Form) -> Candidate:
        if form.model is None:
            lacking = [fault.op for fault in form.faults if fault.op]
            why = f"the converter lacks {some(lacking, 2)}" if lacking else gist(form.faults[0].detail, 160)
            return Candidate(path, faults=form.faults).fail(form.status, why)
        model, own = form.model, BACKENDS[path.backend].opens[-1]
        if model.source["format"] != own or (model is self._job.model and not model.graph):
            file = self._made(path.backend, f"{path.backend}.models:store", model.source, [])
        else:
            file = (own_copy(self._lab, model) if model is self._job.model else model).source["path"]
        return replace(self.at(path, file), steps=list(filter(None, [form.route])))

    def routes(self, path: Path, like: Sequence[str] | None = None) -> Iterator[Candidate]:
        """The model as it is, by each route to that backend in turn. Each is made only when it is asked for.

        ``like`` has the steps of a model in torch's own format, and keeps to the form that they name.
        """
        own = [form for form, step in _TORCH_FORMS.items() if like is None or step == "".join(like)]
        for form in own if path.backend == "torch" else self._forms.of(Target(*path[:3])):
            try:
                yield self._in_torch(path, form) if isinstance(form, str) else self._in_form(path, form)
            except Failed as failure:
                yield Candidate(path).fail(failure.status, gist(str(failure), 160))

    def repaired(self, path: Path, file: str = "") -> Candidate | None:
        """That ONNX file, or else the model's first ONNX form, mended for the path. None if there is no such form."""
        target = Target(*path[:3])
        model = open_onnx(file) if file else self._forms.onnx()
        if model is None:
            return None
        if not find_spec("onnx_ir"):
            return Candidate(path).fail(UNAVAILABLE, "a repair needs onnx-ir, the `repair` extra")
        from doctor.repairing.repairer import Refused, Repairer
        from doctor.repairing.staging import Staging

        output = os.path.join(workspace(self._lab), "model.onnx")
        with Staging(output, ()) as staging:
            try:
                result = Repairer(self._bench, model, target, staging).run()
            except Refused as refusal:
                return Candidate(path, faults=refusal.faults).fail(UNSUPPORTED, str(refusal))
            staging.commit(result.draft)
        if "openvino" in BACKENDS[path.backend].opens:
            output = self._made(path.backend, f"{path.backend}.models:store", {"path": output}, [])
        return replace(
            self.at(path, output), steps=["repaired"] * (target.dtype == model.dtype), repairs=result.changes
        )

    def layers(self, way: Way, base: Candidate) -> Layers:
        job = f"{way.job.partition(':')[0]}:describe"
        return dict(self._run(tool_of(way), job, source={"path": base.entrant["path"]}))

    def derived(self, way: Way, base: Candidate, options: Mapping[str, Any]) -> str:
        """The file of that way's model, made from one in float32."""
        wanted = {**way.options, **(way.for_size if self._job.goal.aim == "size" else {}), **options}
        source = {"path": base.entrant["path"]}
        return self._made(tool_of(way), way.job, source, self._job.samples.calibration, **wanted)


def discard(candidate: Candidate) -> None:
    shutil.rmtree(os.path.dirname(candidate.entrant["path"]), ignore_errors=True)
