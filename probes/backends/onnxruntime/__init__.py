"""ONNX Runtime, with each execution provider as a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from probes import dtypes
from probes.api.backend import EVERY_PASS, Backend, Device, RunnerOptions
from probes.api.models import ONNX, RunnerSettings

if TYPE_CHECKING:
    from probes.api.recipes import Quantizer, Recipe, Tuner
    from probes.case import Case

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
#: The folder in which TensorRT keeps the engines that it built.
ENGINE_CACHE = "tensorrt_engines"
#: It calls web services and computes nothing here.
NOT_A_DEVICE = "AzureExecutionProvider"
#: The kernels that read int4 weights. The profiler does not show those, as they are packed beforehand.
INT4_KERNELS = ("MatMulNBits", "GatherBlockQuantized")
_BUILDS = ("gpu", "directml", "openvino", "rocm", "migraphx", "qnn", "cann", "silicon", "webgpu", "training")


def device_of(provider: str) -> str:
    return provider.replace("ExecutionProvider", "").lower()


def provider_chain(provider: str) -> list[str]:
    """The provider, then those that take the nodes that it leaves."""
    return list(dict.fromkeys([provider, CUDA if device_of(provider) == "tensorrt" else CPU, CPU]))


def narrow_types(dtype: str) -> set[str]:
    """What the profiler shows for a kernel that takes this dtype."""
    names = {
        "int8": {"int8", "uint8"},
        "float8_e4m3fn": {"Float8E4M3FN"},
        "float8_e5m2": {"Float8E5M2"},
    }
    return names.get(dtype, {dtype})


def _usual_sizes(options: RunnerOptions) -> dict[str, int]:
    """By the name of a dynamic axis. A graph may give one name to axes that differ, and those stay dynamic."""
    shapes = options.usual_shapes or {}
    axes = ((spec.name, *axis) for spec in options.inputs if spec.name in shapes for axis in spec.dynamic_axes.items())
    sizes = sorted({(name, shapes[given][axis]) for given, axis, name in axes if name})
    names = [name for name, _ in sizes]
    return {name: size for name, size in sizes if names.count(name) == 1}


class OnnxRuntime(Backend):
    name = module = "onnxruntime"
    title = "ONNX Runtime"
    rank = 2
    distributions = ("onnxruntime", *(f"onnxruntime-{build}" for build in _BUILDS))
    devices = (
        *("cpu", "cuda", "tensorrt", "nvtensorrtrtx", "dml", "coreml", "openvino", "rocm", "migraphx"),
        *("dnnl", "qnn", "xnnpack", "webgpu", "vitisai", "cann", "acl", "armnn", "nnapi", "rknpu", "vsinpu"),
    )
    variables = ("ORT_", "ALLOW_RELEASED_ONNX", "CUDA", "CUDNN", "NVIDIA_", "TRT_")
    environment = {"ORT_DISABLE_TELEMETRY": "1"}
    import_seconds = {"onnxruntime": 0.25}
    cell_seconds = 0.001
    dtypes = dtypes.KNOWN
    op_forms = ("onnx",)
    opens = (ONNX,)
    precisions = ("float32", "float16", "bfloat16")
    needs_typed_graph = True
    runs_nodes = True
    passes = (
        *("DivMulFusion", "EliminateIdentity", "EliminateSlice", "EliminateDropout", "UnsqueezeElimination"),
        *("ExpandElimination", "CastElimination", "CastChainElimination", "NoopElimination", "PreShapeNodeElimination"),
        *("FuseReluClip", "GemmSumFusion", "GemmTransposeFusion", "NotWhereFusion", "ConvAddFusion", "ConvMulFusion"),
        *("ConvBNFusion", "Pad_Fusion", "MatMul_BatchNormalization_Fusion", "LabelEncoderFusion", "ConstantSharing"),
        *(
            "CommonSubexpressionElimination",
            "ConstantFolding",
            "MatMulAddFusion",
            "ReshapeFusion",
            "TransposeOptimizer",
        ),
        *("GeluFusionL1", "GeluFusionL2", "LayerNormFusionL1", "LayerNormFusionL2", "SimplifiedLayerNormFusion"),
        *("GemmActivationFusion", "ConvActivationFusion", "AttentionFusion", "EmbedLayerNormFusion", "BiasGeluFusion"),
        *("GatherSliceToSplitFusion", "GatherToSliceFusion", "MatmulTransposeFusion", "SkipLayerNormFusion"),
        *("FastGeluFusion", "QuickGeluFusion", "BiasSoftmaxFusion", "MatMulScaleFusion", "MatMulActivationFusion"),
        *("QDQSelectorActionTransformer", "NchwcTransformer", "NhwcTransformer", "ConvAddActivationFusion"),
    )

    def reproducer(self, case: Case, device: str) -> str:
        from .script import script

        return script(case, device)

    def decoder_builder(self) -> Recipe:
        from .recipes import GenAiBuilder

        return GenAiBuilder()

    def tuners(self) -> Sequence[Tuner]:
        from .recipes import FuseAttention

        return (FuseAttention(),)

    def quantizers(self) -> Sequence[Quantizer]:
        from .recipes import BlockInt4Weights, BlockInt8Weights, DynamicInt8, StaticQdq

        return DynamicInt8(), BlockInt8Weights(), BlockInt4Weights(), StaticQdq()

    def settings(self, options: RunnerOptions) -> RunnerSettings:
        settings = {"providers": provider_chain(options.device.description), "threads": options.threads}
        if sizes := _usual_sizes(options):
            settings["usual_sizes"] = sizes
        if options.custom_ops:
            settings["custom_ops"] = list(options.custom_ops)
        if options.disabled_passes == (EVERY_PASS,):
            return {**settings, "optimize_graph": False}
        return (
            {**settings, "disabled_optimizers": list(options.disabled_passes)} if options.disabled_passes else settings
        )

    def usage(self, path: str, device: Device, dtype: str, release: tuple[int, ...]) -> str:
        providers = provider_chain(device.description)
        preload = "onnxruntime.preload_dlls()\n" if CUDA in providers and release >= (1, 21) else ""
        imports = "import onnxruntime\n"
        listed: list[object] = [*providers]
        if TENSORRT in providers:
            imports += f"import tensorrt_libs  # delete {ENGINE_CACHE}/ when the model changes\n"
            listed[0] = TENSORRT, {"trt_engine_cache_enable": True, "trt_engine_cache_path": ENGINE_CACHE}
        return f"{imports}{preload}session = onnxruntime.InferenceSession({path}, providers={listed})"


BACKEND = OnnxRuntime()
