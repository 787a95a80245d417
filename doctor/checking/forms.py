"""The forms in which a backend can be given a model: as it is, exported to ONNX, or converted directly."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from doctor.checking.bench import Bench, Target
from doctor.checking.faults import Fault
from doctor.models.opened import Opened, open_onnx, workspace
from doctor.wording import count
from matrix.jobs import Reply
from matrix.lab import Lab
from probes.backends import BACKENDS
from probes.outcome import UNSUPPORTED


class Form(NamedTuple):
    """Either ``model``, or the ``status`` and ``faults`` with which making it failed."""

    model: Opened | None
    #: How it was made, and the code that makes it.
    route: str = ""
    code: str = ""
    status: str = UNSUPPORTED
    faults: tuple[Fault, ...] = ()
    #: What had to be done to the converter.
    workarounds: tuple[str, ...] = ()


def faults_of(failure: Mapping[str, Any], title: str) -> list[Fault]:
    """From a converter's ``message``, the places of ops that are ``lacking``, and other places that are ``blamed``."""
    message = failure["message"]
    lacking = [
        Fault("converter-lacks-op", "", f"{module} ({op})", op, "", title) for module, op in failure.get("lacking", ())
    ]
    blamed = [
        Fault("conversion-fails", "", f"{module} ({op})", op, why, title)
        for module, op, why in failure.get("blamed", ())
    ]
    # The converter may have stopped at something else than the ops that it lacks.
    if any(fault.op.rpartition(":")[2] in message for fault in lacking):
        return [lacking[0]._replace(detail=message), *lacking[1:], *blamed]
    return [*lacking, *(blamed or [Fault("conversion-fails", detail=message, target=title)])]


def _failed(reply: Reply, title: str) -> Form:
    failure = reply.value or {"message": reply.message}
    return Form(None, status=reply.status or UNSUPPORTED, faults=tuple(faults_of(failure, title)))


def takes(backend: str, form: str) -> bool:
    """Whether a model in that format can reach the backend."""
    spec = BACKENDS[backend]
    return form in spec.opens or (form == "torch" and ("onnx" in spec.opens or "convert" in spec.offers))


def own_copy(lab: Lab, model: Opened) -> Opened:
    """An ONNX model alone in a folder of ours, with no links: tools write beside a model, and refuse links."""
    assert model.graph
    folder = workspace(lab)
    places = {place.location: place.path for place in model.graph.external.values() if os.path.isfile(place.path)}
    for name, path in {**places, "model.onnx": model.graph.path}.items():
        os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
        shutil.copyfile(path, os.path.join(folder, name))
    return model._replace(source={**model.source, "path": os.path.join(folder, "model.onnx")})


class Forms:
    def __init__(self, bench: Bench, model: Opened) -> None:
        self._bench = bench
        self._model = model
        self._made: dict[tuple[str, ...], Form] = {}

    def _make(self, backend: str, job: str, model: Opened, **arguments: Any) -> Reply:
        given = self._bench.calls
        return self._bench.job(
            backend, job, model, source=model.source, inputs=given.paths, folder=workspace(self._bench.lab), **arguments
        )

    def _exported(self, dynamo: bool) -> Form:
        key = ("onnx", str(dynamo))
        if key not in self._made:
            reply = self._make("torch", "probes.backends.torch.export:convert", self._model, dynamo=dynamo)
            if reply.status or "message" in reply.value:
                self._made[key] = _failed(reply, "ONNX")
            else:
                names = [port.name for port in self._model.inputs]
                axes = {port.name: port.dynamic_axes for port in self._model.inputs}
                options = "dynamo=True" if dynamo else f"dynamic_axes={axes}, opset_version=17, dynamo=False"
                code = f"torch.onnx.export(model, example_inputs, 'model.onnx', input_names={names}, {options})\n"
                self._made[key] = Form(
                    open_onnx(reply.value["path"])._replace(name="model.onnx"),
                    "through ONNX" + " (dynamo)" * dynamo,
                    code,
                )
        return self._made[key]

    def _converted(self, target: Target) -> Form:
        key = (target.backend, target.dtype)
        if key not in self._made:
            arguments = {"to": target.backend, "dtype": target.dtype}
            reply = self._make("torch", "probes.backends.torch.export:convert_directly", self._model, **arguments)
            failed = reply.status or "message" in reply.value
            made = None if failed else self._model._replace(source=reply.value)
            mended = tuple((reply.value or {}).get("workarounds", ()))
            route = "converted directly" + f" with {count(len(mended), 'workaround')}" * bool(mended)
            self._made[key] = (
                _failed(reply, BACKENDS[target.backend].title) if failed else Form(made, route, workarounds=mended)
            )
        return self._made[key]

    def quantized(self, model: Opened, target: Target) -> Form:
        model = own_copy(self._bench.lab, model) if model.graph else model
        reply = self._make(target.backend, f"probes.backends.{target.backend}.models:quantize", model)
        if reply.status:
            return _failed(reply, f"{BACKENDS[target.backend].title} int8")
        return Form(model._replace(source=reply.value, dtype="int8", graph=None), "quantized")

    def onnx(self) -> Opened | None:
        """The model itself if it is an ONNX file, or else the first export that succeeded."""
        made = (self._model, *(form.model for form in self._made.values()))
        return next((model for model in made if model and model.graph), None)

    def of(self, target: Target) -> Iterator[Form]:
        """In the order in which to try them. A later one is made only if it is asked for."""
        spec = BACKENDS[target.backend]
        if self._model.source["format"] in spec.opens:
            yield Form(self._model)
            return
        if "onnx" in spec.opens:
            yield self._exported(dynamo=False)
        if "convert" in spec.offers:
            yield self._converted(target)
        if "onnx" in spec.opens and "onnxscript" in self._bench.lab.stack.packages:
            yield self._exported(dynamo=True)
