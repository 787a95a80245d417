"""The inputs that an ONNX graph declares."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from probes.api.models import TensorSpec
from probes.onnx_graph.types import name_of

_KEEPS_VALUES = ("Reshape", "Cast", "Squeeze", "Unsqueeze", "Identity", "Flatten")


def spec_of(value: Any) -> TensorSpec:
    """An optional tensor is always given."""
    kind = value.type
    if kind.optional_type.elem_type.HasField("tensor_type"):
        kind = kind.optional_type.elem_type
    tensor = kind.tensor_type
    dims = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param for dim in tensor.shape.dim
    ]
    dtype = name_of(tensor.elem_type) if kind.HasField("tensor_type") else str(kind.WhichOneof("value"))
    return TensorSpec(value.name, dtype, tuple(dims) if tensor.HasField("shape") else None)


def _table_sizes(graph: Any, nodes: Iterable[Any], indices: list[str]) -> dict[str, int]:
    """An input that indexes a table, perhaps after a change of shape or type, must stay below its size."""
    rows = {tensor.name: tensor.dims for tensor in graph.initializer if all(tensor.dims)}
    origins = {name: name for name in indices}
    sizes: dict[str, int] = {}
    for node in nodes if indices else ():
        if node.op_type in _KEEPS_VALUES and node.input[:1] and node.input[0] in origins:
            origins.update(dict.fromkeys(node.output, origins[node.input[0]]))
        is_lookup = node.op_type == "Gather" and len(node.input) == 2
        if is_lookup and node.input[1] in origins and rows.get(node.input[0]):
            dims, name = rows[node.input[0]], origins[node.input[1]]
            size = dims[next((one.i for one in node.attribute if one.name == "axis"), 0) % len(dims)]
            sizes[name] = min(sizes.get(name, size), size)
    return sizes


def inputs_of(graph: Any, nodes: Iterable[Any]) -> tuple[TensorSpec, ...]:
    """Of a ``GraphProto``, with its nodes in the order in which they run."""
    defaults = {tensor.name for tensor in graph.initializer}
    specs = [spec_of(value)._replace(optional=value.name in defaults) for value in graph.input]
    tables = _table_sizes(graph, nodes, [spec.name for spec in specs if "int" in spec.dtype])
    return tuple(spec._replace(table_size=tables.get(spec.name)) for spec in specs)
