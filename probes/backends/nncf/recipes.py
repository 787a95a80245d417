"""Quantize a whole model with NNCF. The result is in OpenVINO's format, and runs there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from probes.api.backend import path_of
from probes.api.errors import stage
from probes.api.models import OPENVINO_IR, ModelSpec, Quantization
from probes.api.recipes import Artifact, BuildRequest, Layers, Quantizer
from probes.runtime import layers, npz

_ROLES = {
    "MatMul": layers.MATMUL,
    "Convolution": layers.CONVOLUTION,
    "GroupConvolution": layers.CONVOLUTION,
    "Gather": layers.EMBEDDING,
}


def _nodes(model: Any) -> list[layers.Node]:
    nodes = []
    constants: set[str] = set()
    for op in model.get_ordered_ops():
        kind, reads = op.get_type_name(), [value.get_node().get_name() for value in op.input_values()]
        if kind == "Constant" or (reads and constants.issuperset(reads)):
            constants.add(op.get_name())
            continue
        position = 0 if kind == "Gather" else 1
        weight = op.input_value(position).get_partial_shape() if constants & set(reads[position : position + 1]) else ()
        shape = [dim.get_min_length() for dim in weight]
        shape = shape[::-1] if kind == "MatMul" and op.get_attributes()["transpose_b"] else shape
        nodes.append(layers.Node(op.get_friendly_name(), _ROLES.get(kind, ""), shape, reads, [op.get_name()]))
    return nodes


def _has_attention(model: Any) -> bool:
    """A softmax counts unless it only gives an output."""
    softmaxes = [op for op in model.get_ops() if op.get_type_name() == "Softmax"]
    readers = [reader.get_node().get_type_name() for op in softmaxes for reader in op.output(0).get_target_inputs()]
    fused = any(op.get_type_name() == "ScaledDotProductAttention" for op in model.get_ops())
    return fused or any(not kind.startswith("Result") for kind in readers)


class _NncfQuantizer(Quantizer):
    takes = gives = OPENVINO_IR
    tool = "nncf"
    title = "NNCF int8"

    def layers(self, model: ModelSpec) -> Layers:
        from probes.backends.openvino import models

        graph = models.read(path_of(model))
        return layers.groups(_nodes(graph))._replace(has_attention=_has_attention(graph))

    def _quantize(self, model: Any, request: BuildRequest, **scope: Any) -> Any:
        raise NotImplementedError

    def build(self, request: BuildRequest) -> Artifact:
        import nncf

        from probes.backends.openvino import models

        scope = {"ignored_scope": nncf.IgnoredScope(names=list(self.keep), validate=False)} if self.keep else {}
        with stage("convert"):
            quantized = self._quantize(models.read(path_of(request.model)), request, **scope)
        return Artifact(models.save(quantized, request.folder), dtype="int8")


class Int8Weights(_NncfQuantizer):
    quantization = Quantization.WEIGHTS

    def _quantize(self, model: Any, request: BuildRequest, **scope: Any) -> Any:
        import nncf

        return nncf.compress_weights(model, **scope)


@dataclass(frozen=True)
class StaticInt8(_NncfQuantizer):
    quantization = Quantization.STATIC
    #: For a transformer: how much of the activations' outliers SmoothQuant moves into the weights. NNCF's is 0.95.
    alpha: float | None = None
    #: Activations get a zero point of their own, so that those of one sign use all the levels.
    is_asymmetric: bool = False
    #: The ranges hold the largest values seen, and not the mean of each call's largest.
    has_whole_ranges: bool = False

    def describe(self) -> str:
        steps = {
            f"SmoothQuant alpha {self.alpha}": self.alpha,
            "mixed preset": self.is_asymmetric,
            "min-max ranges": self.has_whole_ranges,
        }
        return ", ".join(filter(None, [super().describe(), *(step for step, taken in steps.items() if taken)]))

    def alternatives(self, layers: Layers) -> Sequence[Quantizer]:
        if layers.has_attention:  # NNCF smooths only a transformer, and gives it the mixed preset by itself
            return [replace(self, alpha=alpha) for alpha in (0.8, 0.6)]
        return [replace(self, is_asymmetric=True, has_whole_ranges=whole) for whole in (False, True)]

    def _quantize(self, model: Any, request: BuildRequest, **scope: Any) -> Any:
        import nncf
        from nncf.quantization import advanced_parameters as advanced
        from nncf.quantization.range_estimator import RangeEstimatorParametersSet

        calls = request.calibration or request.examples
        options = {"overflow_fix": advanced.OverflowFix.ENABLE if self.seven_bits else advanced.OverflowFix.DISABLE}
        if self.alpha:
            options["smooth_quant_alphas"] = advanced.AdvancedSmoothQuantParameters(matmul=self.alpha)
        if self.has_whole_ranges:
            options["activations_range_estimator_params"] = RangeEstimatorParametersSet.MINMAX
        return nncf.quantize(
            model,
            nncf.Dataset(list(calls), npz.load),
            preset=nncf.QuantizationPreset.MIXED if self.is_asymmetric else None,
            subset_size=len(calls),
            model_type=nncf.ModelType.TRANSFORMER if _has_attention(model) else None,
            advanced_parameters=advanced.AdvancedQuantizationParameters(**options),
            **scope,
        )
