"""OpenVINO. Ops come through its ONNX reader, or through its torch converter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from probes import dtypes
from probes.api.backend import Backend, Device, RunnerOptions, path_of
from probes.api.models import ONNX, OPENVINO_IR, ModelSpec, RunnerSettings, Signature, Target

if TYPE_CHECKING:
    from probes.api.faults import Fault
    from probes.api.recipes import Quantizer, Recipe
    from probes.case import Case

HINTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
#: Layers that move values and compute nothing.
PLUMBING = ("Input", "Output", "Const", "Reorder", "Convert", "Parameter", "Result", "Constant")
#: Where a model has layers like these, they are the work, and the others only prepare it.
PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "Gemm", "RNNSeq", "RNNCell")
#: Fused steps. It reports the precision of its first input, which may be that of a cast inside it.
FUSED = "Subgraph"


def precision_hint(device: str, dtype: str) -> dict[str, str]:
    """Left alone, a device may run float32 in 16 bits. An NPU has one precision, and refuses to be told any."""
    return {} if device.startswith("npu") else {"INFERENCE_PRECISION_HINT": HINTS.get(dtype, "f32")}


class OpenVino(Backend):
    name = module = "openvino"
    title = "OpenVINO"
    rank = 3
    distributions = ("openvino", "openvino-nightly")
    devices = ("cpu", "gpu", "npu", "gna")
    variables = ("OV_", "OPENVINO", "ONEDNN_", "DNNL_", "OCL_", "ZE_", "TBB_")
    environment = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    # Releases before 2025 ignore the variable, and use a stub when this package is absent.
    hidden_at_import = ("openvino_telemetry",)
    import_seconds = {"openvino": 0.3}
    cell_seconds = 0.012
    dtypes = dtypes.KNOWN
    op_forms = ("onnx", "torch")
    opens = (ONNX, OPENVINO_IR)
    precisions = ("float32", "float16", "bfloat16")
    runs_nodes = needs_node_shapes = True
    passes = ("Snippets",)

    def reproducer(self, case: Case, device: str) -> str:
        from .script import script

        return script(case, device)

    def converters(self) -> Sequence[Recipe]:
        from .recipes import ConvertFromTorch

        return (ConvertFromTorch(),)

    def savers(self) -> Sequence[Recipe]:
        from .recipes import SaveIr

        return (SaveIr(),)

    def quantizers(self) -> Sequence[Quantizer]:
        from probes.backends.nncf.recipes import Int8Weights

        return (Int8Weights(),)

    def settings(self, options: RunnerOptions) -> RunnerSettings:
        config = {"PERFORMANCE_HINT": "LATENCY", **precision_hint(options.device.name, options.dtype)}
        threads = {"threads": options.threads} if options.device.name == "cpu" else {}
        if options.device.name == "cpu" and options.disabled_passes:  # the one pass that has a switch
            config["SNIPPETS_MODE"] = "DISABLE"
        if options.float_activations and options.release >= (2024, 0) and not options.device.name.startswith("npu"):
            config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
        return {
            "device": options.device.name.upper(),
            "config": config,
            "usual_shapes": options.usual_shapes,
            **threads,
        }

    def usage(self, path: str, device: Device, dtype: str, release: tuple[int, ...]) -> str:
        module, config = "openvino.runtime" if release < (2023, 1) else "openvino", precision_hint(device.name, dtype)
        return f"import {module}\nmodel = {module}.Core().compile_model({path}, {device.name.upper()!r}, {config})"

    def signature(self, model: ModelSpec, example: str, every_axis: bool) -> Signature:
        from .models import read, signature

        return signature(read(path_of(model)))

    def scan(self, model: ModelSpec, target: Target, calls: Sequence[str]) -> list[Fault]:
        from .models import overflows, read

        return overflows(read(path_of(model)), calls) if target.dtype == "float16" else []


BACKEND = OpenVino()
