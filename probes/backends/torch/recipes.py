"""The ways out of a torch module: to ONNX, or to a file that torch runs without optdoctor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from probes.api.models import MODULE, ONNX, Format, Target, TensorSpec
from probes.api.recipes import Artifact, BuildRequest, Recipe, Tuner

OPSET = 17
_EVAL = "import torch\nmodel = model.eval()\n"


def repeats_for_export(spec: TensorSpec, shape: Sequence[int]) -> list[int]:
    """How often to repeat an example along each axis, since ``torch.export`` takes a size of 1 for a fixed one."""
    return [2 if size == 1 and axis in spec.dynamic_axes else 1 for axis, size in enumerate(shape)]


def _export_call(inputs: Sequence[TensorSpec], outputs: Sequence[str], options: str) -> str:
    names = f"input_names={[spec.name for spec in inputs]}, output_names={list(outputs)}"
    return f"torch.onnx.export(model, example_inputs, 'model.onnx', {names},\n                  {options})\n"


class TorchScriptExport(Recipe):
    takes, gives = MODULE, ONNX
    tool = "torch"
    title = "ONNX"
    rank = 0
    runs_on_example = traces = True

    def describe(self) -> str:
        return "through ONNX"

    def code(self, inputs: Sequence[TensorSpec], outputs: Sequence[str], example: Mapping[str, Sequence[int]]) -> str:
        axes = {spec.name: spec.dynamic_axes for spec in inputs}
        return _EVAL + _export_call(inputs, outputs, f"dynamic_axes={axes}, opset_version={OPSET}, dynamo=False")

    def build(self, request: BuildRequest) -> Artifact:
        from probes.backends.torch import export

        return export.by_tracing(request, OPSET)


class ScriptedExport(TorchScriptExport):
    """``torch.jit.script`` compiles the model's code, so that its branches and loops reach the graph."""

    rank = 3
    runs_on_example = traces = False

    def describe(self) -> str:
        return "through ONNX (scripted)"

    def code(self, inputs: Sequence[TensorSpec], outputs: Sequence[str], example: Mapping[str, Sequence[int]]) -> str:
        return super().code(inputs, outputs, example).replace("model.eval()", "torch.jit.script(model.eval())")

    def build(self, request: BuildRequest) -> Artifact:
        from probes.backends.torch import export

        return export.by_scripting(request, OPSET)


class DynamoExport(TorchScriptExport):
    packages = ("onnxscript",)
    rank = 2
    traces = False

    def describe(self) -> str:
        return "through ONNX (dynamo)"

    def code(self, inputs: Sequence[TensorSpec], outputs: Sequence[str], example: Mapping[str, Sequence[int]]) -> str:
        axes = [list(spec.dynamic_axes) for spec in inputs]
        repeats = [repeats_for_export(spec, example[spec.name]) for spec in inputs]
        lines = _EVAL
        if any(2 in times for times in repeats):
            given = "example_inputs" if len(inputs) > 1 else "torch.utils._pytree.tree_leaves(example_inputs)"
            lines += f"example_inputs = tuple(x.repeat(n) for x, n in zip({given}, {repeats}))  # a size of 1 freezes\n"
        shapes = f"dynamic_shapes=[dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in {axes}]"
        return lines + _export_call(inputs, outputs, f"{shapes}, dynamo=True")

    def build(self, request: BuildRequest) -> Artifact:
        from probes.backends.torch import export

        return export.by_dynamo(request)


@dataclass(frozen=True)
class SaveTrace(Recipe):
    takes, gives = MODULE, Format("saved torch")
    tool = title = "torch"
    runs_on_example = traces = True
    device: str = "cpu"
    dtype: str = "float32"

    def for_target(self, target: Target) -> Recipe:
        return replace(self, device=target.device, dtype=target.dtype)

    def build(self, request: BuildRequest) -> Artifact:
        from probes.backends.torch import saving

        return saving.as_graph(request, self.device, self.dtype, traced=not isinstance(self, SaveProgram))


class SaveProgram(SaveTrace):
    traces = False

    def describe(self) -> str:
        return "saved with torch.export"


class CompileOnLoad(SaveProgram, Tuner):
    """AOTInductor would tie the result to this CPU's instructions, so the machine that loads it compiles it."""

    variant = "compiled"
    is_slow = True

    def describe(self) -> str:
        return "torch.compile as it loads"


class SaveCode(Recipe):
    takes, gives = MODULE, SaveTrace.gives
    tool = title = "torch"

    def describe(self) -> str:
        return "saved as its own code and weights"

    def build(self, request: BuildRequest) -> Artifact:
        from probes.backends.torch import saving

        return saving.as_code(request)
