"""The ways to a model in OpenVINO's own format."""

from __future__ import annotations

import re
from dataclasses import dataclass

from probes.api.backend import path_of
from probes.api.errors import BackendError, stage
from probes.api.models import MODULE, ONNX, OPENVINO_IR, Target
from probes.api.recipes import Artifact, BuildRequest, Recipe, conversion_error
from probes.runtime import loading, npz


@dataclass(frozen=True)
class SaveIr(Recipe):
    takes, gives = ONNX, OPENVINO_IR
    tool = "openvino"
    title = "OpenVINO"
    float16_weights: bool = False

    def for_target(self, target: Target) -> Recipe:
        return SaveIr(target.dtype == "float16")

    def build(self, request: BuildRequest) -> Artifact:
        from probes.backends.openvino import models

        model = models.read(path_of(request.model))
        if self.float16_weights:
            with stage("convert"):
                from openvino._offline_transformations import compress_model_transformation

                compress_model_transformation(model)
        return Artifact(models.save(model, request.folder))


def _ops_named(message: str, heading: str, pattern: str) -> list[str]:
    return re.findall(pattern, " ".join(re.findall(f"{heading}: (.*)", message)))


class ConvertFromTorch(Recipe):
    takes, gives = MODULE, OPENVINO_IR
    tool = "torch"  # the model is loaded there already
    runs_on_example = traces = True
    title = "OpenVINO"

    def describe(self) -> str:
        return "converted directly"

    def build(self, request: BuildRequest) -> Artifact:
        loading.require("openvino", "this conversion")
        from probes.backends.openvino import models, runtime
        from probes.backends.torch import export, loaders, torchscript, tracing

        converter, adapter = runtime.torch_converter(), loaders.load(request.model)
        examples, is_traced = adapter.tensors(npz.load(request.examples[0])), torchscript.is_offered()
        graph = export.for_converter(adapter, request, is_traced)
        shapes = [[dim if isinstance(dim, int) else -1 for dim in spec.dims or ()] for spec in request.inputs]
        try:
            with stage("convert"):
                model = converter(graph, example_input=examples, input=shapes)
        except BackendError as error:
            lacking = _ops_named(error.message, "No conversion rule found for operations", r"\w+::\w+")
            failed = _ops_named(error.message, "Conversion is failed for", r"aten::\w+")
            places = tracing.places(graph, lacking or failed) if is_traced else []
            raise conversion_error(error.message, places) from error
        outputs = adapter.output_names(examples)
        for port, name in (*zip(model.inputs, adapter.module.names), *zip(model.outputs, outputs)):
            port.get_tensor().set_names({name})
        return Artifact(models.save(model, request.folder), outputs)
