"""Dynamic int8, which needs no calibration. Its integer convolution is slow and coarse, so only products."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from probes.models import layers
from probes.stages import stage

_ROLES = {"MatMul": layers.PRODUCT, "Gemm": layers.PRODUCT, "Gather": layers.TABLE}
_MOST_PROTOBUF_BYTES = 2_000_000_000


def _node(node: Any, shapes: dict[str, list[int]]) -> layers.Node:
    weight = next(iter(node.input[int(node.op_type != "Gather") :]), "")
    transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    shape = shapes.get(weight, [])[:: -1 if transposed else 1]
    return layers.Node(node.name, _ROLES.get(node.op_type, ""), shape, node.input, node.output)


def describe(source: dict[str, Any]) -> dict[str, list[str]]:
    """The groups of layers that may be worth keeping in float."""
    with stage("convert"):
        graph = import_module("onnx").load(source["path"], load_external_data=False).graph
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    shapes.update({node.output[0]: list(node.attribute[0].t.dims) for node in graph.node if node.op_type == "Constant"})
    return layers.groups([_node(node, shapes) for node in graph.node])


def quantize(
    source: dict[str, Any],
    inputs: Sequence[str],
    folder: str,
    keep: Sequence[str] = (),
    seven_bits: bool = True,
    tables: bool = False,
) -> dict[str, Any]:
    """The quantizer writes a file beside the model, which must therefore be alone in a folder of ours."""
    path = os.path.join(folder, "model.onnx")
    size = sum(entry.stat().st_size for entry in os.scandir(os.path.dirname(source["path"])))
    with stage("convert"):
        import_module("onnxruntime.quantization").quantize_dynamic(
            source["path"],
            path,
            op_types_to_quantize=["MatMul", "Gemm", *["Gather"] * tables],
            per_channel=True,
            reduce_range=seven_bits,
            # It turns a Gemm into a MatMul first, under a longer name.
            nodes_to_exclude=[*keep, *(f"{name}_MatMul" for name in keep)],
            use_external_data_format=size > _MOST_PROTOBUF_BYTES,
        )
    return {"format": "onnx", "path": path}
