"""Quantize a whole model with NNCF. The result is in OpenVINO's format, and runs there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from probes.api.backend import path_of
from probes.api.errors import stage
from probes.api.models import OPENVINO_IR, ModelSpec, Quantization
from probes.api.recipes import Artifact, BuildRequest, Layer, LayerCounts, Quantizer
from probes.runtime import npz

#: On the transformers that were measured, it is more faithful than NNCF's own 0.95.
_USUAL_ALPHA = 0.8


class _NncfQuantizer(Quantizer):
    takes = gives = OPENVINO_IR
    tool = "nncf"
    title = "NNCF int8"

    def layers(self, model: ModelSpec) -> LayerCounts:
        from probes.backends.openvino import graphs, models

        with stage("convert"):
            return graphs.layers(models.read(path_of(model)))

    def _quantize(self, model: Any, request: BuildRequest) -> Any:
        raise NotImplementedError

    def _with_fake_quantize(self, model: Any, request: BuildRequest) -> Any:
        """In float, with a ``FakeQuantize`` for all that it would round."""
        raise NotImplementedError

    def _scope(self, more: Sequence[str] = ()) -> dict[str, Any]:
        import nncf

        names = [*self.keep, *more]
        lenient = {"validate": False} if hasattr(nncf.IgnoredScope, "validate") else {}
        return {"ignored_scope": nncf.IgnoredScope(names=names, **lenient)} if names else {}

    def sensitivity(self, request: BuildRequest) -> list[Layer]:
        from probes.backends.openvino import models
        from probes.backends.openvino.simulator import OpenVinoSimulator
        from probes.runtime.sensitivity import measure

        with stage("run"):
            simulator = OpenVinoSimulator(self._with_fake_quantize(models.read(path_of(request.model)), request))
            return measure(simulator, request.calibration or request.examples)

    def build(self, request: BuildRequest) -> Artifact:
        from probes.backends.openvino import models

        with stage("convert"):
            quantized = self._quantize(models.read(path_of(request.model)), request)
        return Artifact(models.save(quantized, request.folder), dtype="int8")


class Int8Weights(_NncfQuantizer):
    quantization = Quantization.WEIGHTS

    def _quantize(self, model: Any, request: BuildRequest) -> Any:
        import nncf

        return nncf.compress_weights(model, **self._scope())

    def _with_fake_quantize(self, model: Any, request: BuildRequest) -> Any:
        from probes.backends.openvino.simulator import with_rounded_weights

        return with_rounded_weights(model)


@dataclass(frozen=True)
class StaticInt8(_NncfQuantizer):
    quantization = Quantization.STATIC
    #: For a transformer: how much of the activations' outliers SmoothQuant moves into the weights.
    alpha: float = _USUAL_ALPHA
    #: Activations get a zero point of their own, so that those of one sign use all the levels.
    is_asymmetric: bool = False
    #: The ranges hold the largest values seen, and not the mean of each call's largest.
    uses_min_max: bool = False
    corrects_biases: bool = True

    def _settings(self) -> dict[str, bool]:
        return {
            **super()._settings(),
            f"SmoothQuant alpha {self.alpha}": self.alpha != _USUAL_ALPHA,
            "mixed preset": self.is_asymmetric,
            "min-max ranges": self.uses_min_max,
            "no bias correction": not self.corrects_biases,
        }

    def finer_options(self, layers: LayerCounts) -> Sequence[dict[str, Any]]:
        # NNCF smooths only a transformer, and gives it the mixed preset by itself.
        own: list[dict[str, Any]] = [{"alpha": 0.6}, {"alpha": 0.95}]
        own = own if layers.has_attention else [{"is_asymmetric": True}]
        return [*own, {"uses_min_max": True}, {"corrects_biases": False}]

    def _quantize(self, model: Any, request: BuildRequest, **overrides: Any) -> Any:
        import nncf
        from nncf.quantization import advanced_parameters as advanced
        from nncf.quantization.range_estimator import RangeEstimatorParametersSet

        from probes.backends.openvino import graphs

        calls, attends = request.calibration or request.examples, graphs.has_attention(model)
        options = {
            "overflow_fix": advanced.OverflowFix.ENABLE if self.seven_bits else advanced.OverflowFix.DISABLE,
            "disable_bias_correction": not self.corrects_biases,
        }
        if attends and hasattr(advanced, "AdvancedSmoothQuantParameters"):
            options["smooth_quant_alphas"] = advanced.AdvancedSmoothQuantParameters(matmul=self.alpha)
        if self.uses_min_max:
            options["activations_range_estimator_params"] = RangeEstimatorParametersSet.MINMAX
        # Looking a row up takes no less time in int8.
        tables = [op.get_friendly_name() for op in graphs.weighted_ops(model) if op.get_type_name() == graphs.TABLE]
        return nncf.quantize(
            model,
            nncf.Dataset(list(calls), npz.load),
            subset_size=len(calls),
            model_type=nncf.ModelType.TRANSFORMER if attends else None,
            advanced_parameters=advanced.AdvancedQuantizationParameters(**{**options, **overrides}),
            **({"preset": nncf.QuantizationPreset.MIXED} if self.is_asymmetric else {}),
            **self._scope(() if self.smallest else tables),
        )

    def _with_fake_quantize(self, model: Any, request: BuildRequest) -> Any:
        return self._quantize(model, request, disable_bias_correction=True, backend_params={"compress_weights": False})
