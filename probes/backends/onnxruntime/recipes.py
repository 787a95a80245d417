"""ONNX Runtime's own fusions and quantizers."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from probes.api.backend import path_of
from probes.api.errors import BackendError, stage
from probes.api.models import MODULE, ONNX, HubModel, ModelSpec, Quantization
from probes.api.outcome import Status
from probes.api.recipes import Artifact, BuildRequest, Layer, LayerCounts, Quantizer, Recipe, Tuner
from probes.runtime import npz, scratch

if TYPE_CHECKING:
    from probes.backends.onnxruntime import graphs

_SMOOTHING_CALLS = 16


class GenAiBuilder(Recipe):
    takes, gives = MODULE, ONNX
    tool = "onnxruntime"
    title = "onnxruntime-genai's builder"
    packages = ("onnxruntime-genai",)

    def describe(self) -> str:
        return "by onnxruntime-genai's builder"

    def build(self, request: BuildRequest) -> Artifact:
        assert isinstance(request.model, HubModel)
        with stage("convert"):
            from probes.backends.onnxruntime import genai

            return genai.build(request.model, request.inputs, request.folder)


class FuseAttention(Tuner):
    """The transformer optimizer. What else it fuses, a session fuses too, so without attention it gains nothing."""

    takes = gives = ONNX
    tool = "onnxruntime"
    title = "ONNX Runtime's transformer optimizer"
    variant = "tuned"
    needs_attention = True

    def describe(self) -> str:
        return "attention fused"

    def build(self, request: BuildRequest) -> Artifact:
        try:
            from onnxruntime.transformers.fusion_options import FusionOptions
            from onnxruntime.transformers.optimizer import optimize_by_fusion
        except ImportError as error:
            raise BackendError(Status.SKIPPED, "convert", f"this release's optimizer needs {error.name}") from None
        with stage("convert"):
            from probes.backends.onnxruntime import graphs

            source, options = path_of(request.model), FusionOptions("bert")
            # With its defaults, the fused nodes would be wrong for padding on the left.
            options.use_raw_attention_mask(True)
            options.enable_embed_layer_norm = False
            model = graphs.load(source)
            before = graphs.fused_attentions(model.graph)
            fused = optimize_by_fusion(model, "bert", optimization_options=options).model
            if graphs.fused_attentions(fused.graph) == before:
                raise BackendError(Status.SKIPPED, "convert", "it has no attention that the optimizer can fuse")
            return Artifact(graphs.save(fused, request.folder, graphs.is_large(source)))


@dataclass(frozen=True)
class Smooth(Recipe):
    takes = gives = ONNX
    tool = "onnxruntime"
    title = "ONNX Runtime int8"
    weight_levels: int = 127

    def describe(self) -> str:
        return "SmoothQuant by layer"

    def build(self, request: BuildRequest) -> Artifact:
        with stage("convert"):
            from probes.backends.onnxruntime.smoothing import smooth

            calls = request.calibration[:_SMOOTHING_CALLS]
            return Artifact(smooth(path_of(request.model), request.folder, calls, self.weight_levels))


@dataclass(frozen=True)
class _OnnxQuantizer(Quantizer):
    takes = gives = ONNX
    tool = "onnxruntime"
    title = "ONNX Runtime int8"
    devices: ClassVar[tuple[str, ...]] = ("cpu",)
    per_channel: bool = True

    @property
    def _kinds(self) -> list[str]:
        return ["MatMul", "Gemm", "Attention", "LSTM", *(["Gather"] if self.smallest else [])]

    @property
    def _weight_levels(self) -> int:
        return 63 if self.seven_bits else 127

    def _settings(self) -> dict[str, bool]:
        return {**super()._settings(), "one scale for each weight": not self.per_channel}

    def layers(self, model: ModelSpec) -> LayerCounts:
        with stage("convert"):
            from probes.backends.onnxruntime import graphs

            return graphs.layers(path_of(model))

    def _rounded(self, layer: graphs.WeightedNode) -> Any:
        from probes.backends.onnxruntime.graphs import TABLE
        from probes.backends.onnxruntime.simulator import rounded

        has_channels = self.per_channel and layer.node.op_type != TABLE
        return rounded(layer.values, layer.output_axis if has_channels else None, self._weight_levels)

    def sensitivity(self, request: BuildRequest) -> list[Layer]:
        with stage("run"):
            from probes.backends.onnxruntime.simulator import OnnxSimulator
            from probes.runtime.sensitivity import measure

            inputs, outputs = self.quantization.rounds_activations, self.quantization is Quantization.STATIC
            with tempfile.TemporaryDirectory(dir=scratch.folder()) as folder:
                return measure(
                    OnnxSimulator(path_of(request.model), folder, self._kinds, self._rounded, inputs, outputs),
                    request.calibration or request.examples,
                )

    def _quantize(self, source: str, path: str, request: BuildRequest, is_large: bool) -> None:
        raise NotImplementedError

    @contextmanager
    def _copy_with_names(self, path: str) -> Iterator[str]:
        """The quantizers write files beside the model, and leave nodes out by name."""
        from probes.backends.onnxruntime import graphs

        with tempfile.TemporaryDirectory(dir=scratch.folder()) as folder:
            yield graphs.save(graphs.load(path), folder, graphs.is_large(path))

    def build(self, request: BuildRequest) -> Artifact:
        path = os.path.join(request.folder, "model.onnx")
        with stage("convert"), self._copy_with_names(path_of(request.model)) as source:
            from probes.backends.onnxruntime import graphs

            self._quantize(source, path, request, graphs.is_large(source))
        return Artifact(path, dtype=self.dtype)


@dataclass(frozen=True)
class DynamicInt8(_OnnxQuantizer):
    """It needs no calibration. Its integer convolution is slow and coarse, so only products."""

    quantization = Quantization.DYNAMIC
    is_smoothed: bool = False

    def unsuited(self, layers: LayerCounts) -> str:
        return "" if layers.products or (self.smallest and layers.tables) else "the model has no matrix product"

    def preparation(self) -> tuple[Recipe, ...]:
        return (Smooth(self._weight_levels),) if self.is_smoothed else ()

    def finer_options(self, layers: LayerCounts) -> Sequence[dict[str, Any]]:
        return [{"is_smoothed": True}]

    def coarser(self) -> Sequence[Quantizer]:
        return [replace(self, per_channel=False)]

    def _quantize(self, source: str, path: str, request: BuildRequest, is_large: bool) -> None:
        from onnxruntime.quantization import quantize_dynamic

        from probes.backends.onnxruntime import graphs

        quantize_dynamic(
            source,
            path,
            op_types_to_quantize=self._kinds,
            per_channel=self.per_channel,
            reduce_range=self.seven_bits,
            nodes_to_exclude=graphs.with_later_names(self.keep),
            use_external_data_format=is_large,
            extra_options={"DefaultTensorType": 1},  # float32, for what follows a fused op and so has no known type
        )


@dataclass(frozen=True)
class StaticQdq(_OnnxQuantizer):
    """Calibrated, in QuantizeLinear and DequantizeLinear nodes, which a session fuses into integer kernels."""

    quantization = Quantization.STATIC
    #: The ranges hold the mean of each call's largest value, and not the largest of all.
    has_mean_ranges: bool = False

    @property
    def _kinds(self) -> list[str]:
        return ["Conv", "Gemm", "MatMul"]

    def _settings(self) -> dict[str, bool]:
        return {**super()._settings(), "mean ranges": self.has_mean_ranges}

    def unsuited(self, layers: LayerCounts) -> str:
        has_few = layers.convolutions < 2 and layers.convolutions <= layers.products
        return "its work is in matrix products, which dynamic int8 rounds more finely" if has_few else ""

    def finer_options(self, layers: LayerCounts) -> Sequence[dict[str, Any]]:
        return [{"has_mean_ranges": True}]

    def disabled_passes(self) -> tuple[str, ...]:
        """A session would round the weights of a float layer that lies between two quantized ones."""
        return ("WeightBiasQuantization",) if self.keep else ()

    def _quantize(self, source: str, path: str, request: BuildRequest, is_large: bool) -> None:
        from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

        from probes.backends.onnxruntime import graphs

        taken = {one.name for one in graphs.load(source, with_weights=False).graph.input}
        calls = (
            {name: values for name, values in npz.load(call).items() if name in taken} for call in request.calibration
        )

        class Reader(CalibrationDataReader):
            def get_next(self) -> Any:
                return next(calls, None)

        between = ["Add", "Relu", "Clip", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"]
        quantize_static(
            source,
            path,
            Reader(),
            op_types_to_quantize=[*self._kinds, *between],
            per_channel=self.per_channel,
            reduce_range=self.seven_bits,
            activation_type=QuantType.QUInt8,
            nodes_to_exclude=list(self.keep),
            use_external_data_format=is_large,
            extra_options={"CalibMovingAverage": self.has_mean_ranges},
        )


@dataclass(frozen=True)
class BlockInt8Weights(_OnnxQuantizer):
    """``MatMulNBits``, with a scale for each block of a weight. It gains where reading the weights takes the time."""

    quantization = Quantization.WEIGHTS
    bits: ClassVar[int] = 8

    @property
    def _kinds(self) -> list[str]:
        return ["MatMul", "Gemm", *(["Gather"] if self.smallest and self.bits == 8 else [])]

    def unsuited(self, layers: LayerCounts) -> str:
        return "" if layers.products else "the model has no matrix product"

    def _float_model(self, source: str, request: BuildRequest, is_large: bool) -> Any:
        from probes.backends.onnxruntime import graphs

        return graphs.load(source)

    def _quantize(self, source: str, path: str, request: BuildRequest, is_large: bool) -> None:
        from probes.backends.onnxruntime import blocks, graphs

        # Level 4 rounds the activations too, which made-up inputs would flatter.
        level = 4 if request.calibration else 1
        model = blocks.quantize(
            self._float_model(source, request, is_large), self.bits, self.keep, level, self.smallest
        )
        graphs.save(model, os.path.dirname(path), is_large)


@dataclass(frozen=True)
class BlockInt4Weights(BlockInt8Weights):
    title = "ONNX Runtime int4"
    dtype, kept_dtype, bits = "int4", "int8", 4
    uses_gptq: bool = False

    @property
    def is_fitted(self) -> bool:
        return self.uses_gptq

    def _settings(self) -> dict[str, bool]:
        return {"GPTQ": self.uses_gptq, **super()._settings()}

    def finer_options(self, layers: LayerCounts) -> Sequence[dict[str, Any]]:
        return [{"uses_gptq": True}]

    def _float_model(self, source: str, request: BuildRequest, is_large: bool) -> Any:
        from probes.backends.onnxruntime.gptq import compensate

        model = super()._float_model(source, request, is_large)
        if self.uses_gptq:
            compensate(model, request.calibration, self.keep, is_large)
        return model

    def _rounded(self, layer: graphs.WeightedNode) -> Any:
        from probes.backends.onnxruntime import blocks

        if layer.output_axis == 0:
            return blocks.rounded_in_blocks(layer.values.T, self.bits, blocks.INT4_BLOCK).T
        return blocks.rounded_in_blocks(layer.values, self.bits, blocks.INT4_BLOCK)

    def sensitivity(self, request: BuildRequest) -> list[Layer]:
        from probes.backends.onnxruntime import blocks, graphs

        with stage("run"):
            in_int8 = {head.name for head in blocks.tied_heads(graphs.load(path_of(request.model)).graph).values()}
        return [layer for layer in super().sensitivity(request) if not in_int8.issuperset(layer.nodes)]
