"""Quantize a whole model with NNCF. The result is in OpenVINO's format, and runs there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import nncf
from nncf.quantization.advanced_parameters import AdvancedQuantizationParameters, OverflowFix

from probes.backends.openvino import models
from probes.models import calls, layers
from probes.stages import stage

open_model = models.open_model
_KINDS = {"MatMul": layers.PRODUCT, "Convolution": layers.CONVOLUTION, "GroupConvolution": layers.CONVOLUTION}


def _graph(model: Any) -> list[layers.Node]:
    nodes = []
    constants: set[str] = set()
    for op in model.get_ordered_ops():
        kind, reads = op.get_type_name(), [value.get_node().get_name() for value in op.input_values()]
        if kind == "Constant" or (reads and constants.issuperset(reads)):
            constants.add(op.get_name())
            continue
        position = int(kind != "Gather")
        weight = op.input_value(position).get_partial_shape() if constants & set(reads[position : position + 1]) else ()
        shape = [dim.get_min_length() for dim in weight]
        shape = shape[::-1] if kind == "MatMul" and op.get_attributes()["transpose_b"] else shape
        role = layers.TABLE if kind == "Gather" else _KINDS.get(kind, "")
        nodes.append(layers.Node(op.get_friendly_name(), role, shape, reads, [op.get_name()]))
    return nodes


def _ignoring(names: Sequence[str]) -> dict[str, Any]:
    return {"ignored_scope": nncf.IgnoredScope(names=list(names), validate=False)} if names else {}


def describe(source: dict[str, Any]) -> dict[str, list[str]]:
    """The groups of layers that may be worth keeping in float."""
    return layers.groups(_graph(models.read(source)))


def compress(source: dict[str, Any], inputs: Sequence[str], folder: str, keep: Sequence[str] = ()) -> dict[str, Any]:
    """Only the weights, so no data is needed."""
    model = models.read(source)
    with stage("convert"):
        return models.save(nncf.compress_weights(model, **_ignoring(keep)), folder)


def quantize(
    source: dict[str, Any], inputs: Sequence[str], folder: str, keep: Sequence[str] = (), seven_bits: bool = True
) -> dict[str, Any]:
    model = models.read(source)
    softmaxes = [op for op in model.get_ops() if op.get_type_name() == "Softmax"]
    attends = any(op.get_type_name() == "ScaledDotProductAttention" for op in model.get_ops()) or any(
        not reader.get_node().get_type_name().startswith("Result")
        for op in softmaxes
        for reader in op.output(0).get_target_inputs()
    )
    fix = OverflowFix.ENABLE if seven_bits else OverflowFix.DISABLE
    with stage("convert"):
        quantized = nncf.quantize(
            model,
            nncf.Dataset(list(inputs), calls.load),
            subset_size=len(inputs),
            model_type=nncf.ModelType.TRANSFORMER if attends else None,
            advanced_parameters=AdvancedQuantizationParameters(overflow_fix=fix),
            **_ignoring(keep),
        )
    return models.save(quantized, folder)
