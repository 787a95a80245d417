"""Quantize a whole model with NNCF. The result is in OpenVINO's format, and runs there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import nncf
from nncf.quantization.advanced_parameters import AdvancedQuantizationParameters, OverflowFix

from probes.backends.openvino import models
from probes.models import calls
from probes.stages import stage

open_model = models.open_model


def quantize(source: dict[str, Any], inputs: Sequence[str], folder: str) -> dict[str, Any]:
    model = models.read(source)
    attends = sum(node.get_type_name() in ("Softmax", "ScaledDotProductAttention") for node in model.get_ops()) > 1
    with stage("convert"):
        quantized = nncf.quantize(
            model,
            nncf.Dataset(list(inputs), calls.load),
            subset_size=len(inputs),
            model_type=nncf.ModelType.TRANSFORMER if attends else None,
            advanced_parameters=AdvancedQuantizationParameters(overflow_fix=OverflowFix.ENABLE),
        )
    return models.save(quantized, folder)
