"""Find the layers of an OpenVINO model that quantizing changes."""

from __future__ import annotations

from typing import Any

from probes.api.recipes import LayerCounts

PRODUCT, CONVOLUTIONS, TABLE = "MatMul", ("Convolution", "GroupConvolution"), "Gather"


def weight_port(op: Any) -> Any:
    return op.input(0 if op.get_type_name() == TABLE else 1)


def weighted_ops(model: Any) -> list[Any]:
    """Products, convolutions and tables whose float weight depends on no input, in running order."""
    found = []
    constants: set[str] = set()
    for op in model.get_ordered_ops():
        kind, reads = op.get_type_name(), [value.get_node().get_name() for value in op.input_values()]
        if kind == "Constant" or (reads and constants.issuperset(reads)):
            constants.add(op.get_name())
        elif kind in (PRODUCT, *CONVOLUTIONS, TABLE):
            weight = weight_port(op).get_source_output()
            shape, is_float = weight.get_partial_shape(), weight.get_element_type().is_real()
            if weight.get_node().get_name() in constants and is_float and shape.is_static and len(shape) > 1:
                found.append(op)
    return found


def has_attention(model: Any) -> bool:
    """A softmax counts unless it only gives an output."""
    softmaxes = [op for op in model.get_ops() if op.get_type_name() == "Softmax"]
    readers = [reader.get_node().get_type_name() for op in softmaxes for reader in op.output(0).get_target_inputs()]
    fused = any(op.get_type_name() == "ScaledDotProductAttention" for op in model.get_ops())
    return fused or any(not kind.startswith("Result") for kind in readers)


def layers(model: Any) -> LayerCounts:
    kinds = [op.get_type_name() for op in weighted_ops(model)]
    convolutions = sum(kind in CONVOLUTIONS for kind in kinds)
    return LayerCounts(kinds.count(PRODUCT), convolutions, kinds.count(TABLE), has_attention(model))
