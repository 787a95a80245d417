"""Which cell stands for each node of an ONNX model."""

from collections.abc import Collection, Iterator
from typing import Any

from onnx import NodeProto, helper

from doctor.models.graphs import plan, walk
from doctor.models.graphs.model import OnnxModel
from matrix.catalog import Catalog
from probes.api.op_uses import OpUse

#: They compute nothing, or only run the nodes inside them, which are held by themselves.
_NO_KERNEL = ("Constant", "Identity", "Shape", "Size", *walk.CONTROL_FLOW)
#: Where a cell has further nodes, they only bring its inputs into shape.
_AROUND = {"Squeeze", "Unsqueeze", "Gather"}
#: The input whose integer type may be another than the activations'. Both cells are asked.
_WEIGHTS_AT = {"ConvInteger": 1, "MatMulInteger": 1, "QLinearConv": 3, "QLinearMatMul": 3}
_BY_RANK = {"ConvTranspose": "conv_transpose", "MaxPool": "max_pool", "AveragePool": "avg_pool", "Conv": "conv"}
#: By node and attribute: the op for each value, where that is not the node's usual one.
_BY_ATTRIBUTE: dict[str, tuple[str, dict[Any, str]]] = {
    "Pad": ("mode", {b"reflect": "pad_reflect", b"edge": "pad_replicate", b"wrap": "pad_circular"}),
    "ScatterElements": ("reduction", {b"add": "scatter_add", b"max": "scatter_max", b"mul": "", b"min": ""}),
    "ScatterND": ("reduction", {b"add": "index_add", b"max": "", b"mul": "", b"min": ""}),
    "Mod": ("fmod", {1: "fmod"}),
    "Trilu": ("upper", {0: "tril"}),
    "DFT": ("inverse", {1: "ifft"}),
}


def _ops_by_node(catalog: Catalog) -> dict[str, list[str]]:
    """Those that are this node and little else, the plainest first."""
    found: dict[str, list[str]] = {}
    for op, entry in sorted(catalog.ops.items(), key=lambda item: len(item[1]["nodes"])):
        own = set(entry["nodes"]) - _AROUND or set(entry["nodes"])
        if len(own) == 1 and not catalog.source(op):
            found.setdefault(own.pop(), []).append(op)
    return found


def _resize(attributes: dict[str, Any]) -> str:
    mode, smoothed = attributes.get("mode", b"nearest"), attributes.get("antialias")
    if mode == b"cubic":
        return "resize_bicubic_antialias" if smoothed else "resize_bicubic"
    return "resize_nearest" if mode == b"nearest" else "resize_antialias" if smoothed else "resize"


def _by_attributes(node: NodeProto, ranks: dict[str, int]) -> str | None:
    """None if they do not decide, and empty if no cell has them."""
    attributes = {one.name: helper.get_attribute_value(one) for one in node.attribute if not one.HasField("t")}
    if node.op_type == "Resize":
        return _resize(attributes)
    if node.op_type in _BY_RANK:
        axes = len(attributes.get("kernel_shape", ())) or ranks.get("".join(node.input[1:2]), 4) - 2
        is_grouped = (node.op_type, axes) == ("Conv", 2) and attributes.get("group", 1) > 1
        return "grouped_conv2d" if is_grouped else f"{_BY_RANK[node.op_type]}{axes}d"
    name, ops = _BY_ATTRIBUTE.get(node.op_type, ("", {}))
    return ops.get(attributes.get(name))


def op_uses(graph: OnnxModel, catalog: Catalog, narrowed: Collection[str], dtype: str) -> Iterator[OpUse]:
    """The nodes in ``narrowed`` are to compute in ``dtype``, and the others as they are."""
    by_node, ranks = _ops_by_node(catalog), {one.name: len(one.dims) for one in graph.proto.graph.initializer}
    for name, node in graph.nodes.items():
        domain, types = walk.domain_of(node), graph.typing.of[name]
        if not domain and node.op_type in _NO_KERNEL:
            continue
        kind, main = f"{domain}.{node.op_type}".lstrip("."), plan.principal(types)[0]
        own = (types.inputs[main[0]] if main else next(iter(types.outputs), None)) or "an unknown type"
        of_weights = (
            types.inputs[_WEIGHTS_AT[kind]] if len(types.inputs) > _WEIGHTS_AT.get(kind, len(types.inputs)) else None
        )
        decided = None if domain else _by_attributes(node, ranks)
        for used in dict.fromkeys(filter(None, (dtype if name in narrowed else own, of_weights))):
            fitting = (one for one in by_node.get(kind, ()) if used in catalog.support(one, "onnxruntime")["dtypes"])
            yield OpUse(kind, next(fitting, "") if decided is None else decided, used, graph.label(name))
