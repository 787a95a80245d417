"""Read and write the ONNX graphs that are quantized, and find their layers with weights."""

from __future__ import annotations

import copy
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from probes.api.recipes import LayerCounts

#: ``Attention`` is ONNX Runtime's fused one, which holds the weights of query, key and value.
PRODUCTS, CONVOLUTION, TABLE, RECURRENT = ("MatMul", "Gemm", "Attention"), "Conv", "Gather", "LSTM"
_MOST_PROTOBUF_BYTES = 1_500_000_000


class WeightedNode(NamedTuple):
    node: Any
    weight: Any
    #: The axis of the weight along which the output's channels lie.
    output_axis: int

    @property
    def values(self) -> np.ndarray:
        return numpy_helper.to_array(self.weight)


def is_large(path: str) -> bool:
    """Its weights will not fit into one protobuf. The model is alone in its folder."""
    return sum(entry.stat().st_size for entry in os.scandir(os.path.dirname(path))) > _MOST_PROTOBUF_BYTES


class Step(NamedTuple):
    op: str
    inputs: Sequence[str]
    output: str
    attributes: Mapping[str, Any] = {}


def new_nodes(graph: Any, constants: Mapping[str, Any], steps: Iterable[Step]) -> list[Any]:
    """The constants are added to the graph. The nodes are for the caller to place."""
    graph.initializer.extend(numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items())
    return [
        onnx.helper.make_node(step.op, step.inputs, [step.output], f"{step.output}/node", **step.attributes)
        for step in steps
    ]


def replace_nodes(graph: Any, nodes: list[Any]) -> None:
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)


def load(path: str, with_weights: bool = True) -> Any:
    """With a name of its own for each node, by which a quantizer can leave it out, and every weight an initializer."""
    model = onnx.load(path, load_external_data=with_weights)
    nodes, names = [], {""}
    for node in model.graph.node:
        if node.op_type == "Constant" and len(node.attribute[0].t.dims) > 1:
            model.graph.initializer.append(node.attribute[0].t)
            model.graph.initializer[-1].name = node.output[0]
            continue
        if node.name in names:
            node.name = f"{node.op_type}:{node.output[0]}"
        names.add(node.name)
        nodes.append(node)
    replace_nodes(model.graph, nodes)
    model.ir_version = max(model.ir_version, 4)  # before that, each initializer had to be an input too
    return model


def save(model: Any, folder: str, is_large: bool) -> str:
    path = os.path.join(folder, "model.onnx")
    model = copy.deepcopy(model) if is_large else model  # saving would take its weights out
    onnx.save(model, path, save_as_external_data=is_large, location="model.onnx.data")
    return path


def fused_attentions(graph: Any) -> int:
    return sum(node.domain == "com.microsoft" and "Attention" in node.op_type for node in graph.node)


def weighted_nodes(graph: Any) -> list[WeightedNode]:
    """Products, LSTMs, convolutions and tables with a constant float32 weight, in running order."""
    weights = {one.name: one for one in graph.initializer if one.data_type == onnx.TensorProto.FLOAT}
    found = []
    for node in graph.node:
        if node.op_type not in (*PRODUCTS, RECURRENT, CONVOLUTION, TABLE):
            continue
        weight = weights.get(node.input[0 if node.op_type == TABLE else 1])
        flags = {attribute.name for attribute in node.attribute if attribute.i}
        if weight is None or len(weight.dims) < 2:
            continue
        if node.op_type in (CONVOLUTION, RECURRENT) or (len(weight.dims) == 2 and "transA" not in flags):
            found.append(WeightedNode(node, weight, 0 if node.op_type == CONVOLUTION or "transB" in flags else 1))
    return found


def products_by_input(graph: Any) -> dict[str, list[WeightedNode]]:
    """Those whose weight nothing else reads, so that it may be changed."""
    uses = Counter([*(name for node in graph.node for name in node.input), *(one.name for one in graph.output)])
    found = defaultdict(list)
    for product in weighted_nodes(graph):
        if product.node.op_type in PRODUCTS and uses[product.weight.name] == 1:
            found[product.node.input[0]].append(product)
    return dict(found)


def with_later_names(nodes: Iterable[str]) -> list[str]:
    """A quantizer first turns a Gemm into a MatMul, which gets a longer name."""
    return [name for node in nodes for name in (node, f"{node}_MatMul")]


def layers(path: str) -> LayerCounts:
    graph = load(path, with_weights=False).graph
    kinds = [one.node.op_type for one in weighted_nodes(graph)]
    products = sum(kind in (*PRODUCTS, RECURRENT) for kind in kinds)
    return LayerCounts(products, kinds.count(CONVOLUTION), kinds.count(TABLE))
