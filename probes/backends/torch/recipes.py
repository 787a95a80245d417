"""The ways out of a torch module: to ONNX, or to a file that torch runs without optdoctor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from probes.api.models import MODULE, ONNX, Format, Target, TensorSpec
from probes.api.recipes import Artifact, BuildRequest, Recipe

OPSET = 17


class TorchScriptExport(Recipe):
    takes, gives = MODULE, ONNX
    tool = "torch"
    title = "ONNX"
    rank = 0
    dynamo: ClassVar[bool] = False

    def describe(self) -> str:
        return "through ONNX (dynamo)" if self.dynamo else "through ONNX"

    def code(self, inputs: Sequence[TensorSpec]) -> str:
        axes = {spec.name: spec.dynamic_axes for spec in inputs}
        options = "dynamo=True" if self.dynamo else f"dynamic_axes={axes}, opset_version={OPSET}, dynamo=False"
        return f"torch.onnx.export(model, example_inputs, 'model.onnx', input_names={list(axes)}, {options})\n"

    def build(self, request: BuildRequest) -> Artifact:
        from probes.backends.torch import export

        return export.to_onnx(request, self.dynamo, OPSET)


class DynamoExport(TorchScriptExport):
    packages = ("onnxscript",)
    rank = 2
    dynamo = True


@dataclass(frozen=True)
class SaveTrace(Recipe):
    takes, gives = MODULE, Format("saved torch")
    tool = title = "torch"
    device: str = "cpu"
    dtype: str = "float32"

    def for_target(self, target: Target) -> Recipe:
        return replace(self, device=target.device, dtype=target.dtype)

    def build(self, request: BuildRequest) -> Artifact:
        from probes.backends.torch import saving

        return saving.as_graph(request, self.device, self.dtype, traced=not isinstance(self, SaveProgram))


class SaveProgram(SaveTrace):
    def describe(self) -> str:
        return "saved with torch.export"


class SaveCode(Recipe):
    takes, gives = MODULE, SaveTrace.gives
    tool = title = "torch"

    def describe(self) -> str:
        return "saved as its own code and weights"

    def build(self, request: BuildRequest) -> Artifact:
        from probes.backends.torch import saving

        return saving.as_code(request)
