"""Dynamic int8, which needs no calibration. Its integer convolution is slow and coarse, so only products."""

from __future__ import annotations

import os
from typing import Any

from probes.api.backend import path_of
from probes.api.errors import stage
from probes.api.models import ONNX, ModelSpec, Quantization
from probes.api.recipes import Artifact, BuildRequest, Layers, Quantizer
from probes.runtime import layers

_ROLES = {"MatMul": layers.MATMUL, "Gemm": layers.MATMUL, "Gather": layers.EMBEDDING}
_MOST_PROTOBUF_BYTES = 2_000_000_000


def _node(node: Any, shapes: dict[str, list[int]]) -> layers.Node:
    weight = next(iter(node.input[0 if node.op_type == "Gather" else 1 :]), "")
    shape = shapes.get(weight, [])
    if any(attribute.name == "transB" and attribute.i for attribute in node.attribute):
        shape = shape[::-1]
    return layers.Node(node.name, _ROLES.get(node.op_type, ""), shape, node.input, node.output)


class DynamicInt8(Quantizer):
    takes = gives = ONNX
    tool = "onnxruntime"
    title = "ONNX Runtime int8"
    quantization = Quantization.DYNAMIC
    devices = ("cpu",)

    def layers(self, model: ModelSpec) -> Layers:
        with stage("convert"):
            import onnx

            graph = onnx.load(path_of(model), load_external_data=False).graph
        shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
        constants = (node for node in graph.node if node.op_type == "Constant")
        shapes.update({node.output[0]: list(node.attribute[0].t.dims) for node in constants})
        return layers.groups([_node(node, shapes) for node in graph.node])

    def build(self, request: BuildRequest) -> Artifact:
        """The quantizer writes a file beside the model, which must therefore be alone in a folder of ours."""
        source, path = path_of(request.model), os.path.join(request.folder, "model.onnx")
        size = sum(entry.stat().st_size for entry in os.scandir(os.path.dirname(source)))
        with stage("convert"):
            from onnxruntime.quantization import quantize_dynamic

            quantize_dynamic(
                source,
                path,
                op_types_to_quantize=["MatMul", "Gemm", "Gather"] if self.smallest else ["MatMul", "Gemm"],
                per_channel=True,
                reduce_range=self.seven_bits,
                # It turns a Gemm into a MatMul first, under a longer name.
                nodes_to_exclude=[*self.keep, *(f"{name}_MatMul" for name in self.keep)],
                use_external_data_format=size > _MOST_PROTOBUF_BYTES,
            )
        return Artifact(path, dtype="int8")
