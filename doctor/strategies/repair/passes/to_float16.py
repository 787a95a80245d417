"""Convert chosen nodes to float16. The model's inputs and outputs, and all other nodes, stay float32."""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from doctor.models.graphs.editor import GraphEditor, annotate, data_type
from doctor.strategies.repair.passes.types import converted, retarget

HALF, FULL = "float16", "float32"


def _ends(editor: GraphEditor, node: ir.Node) -> tuple[list[int], list[int]]:
    """The positions of the inputs and the outputs that become float16."""
    types = editor.types(node)
    floats = [
        [position for position, dtype in enumerate(dtypes) if dtype == FULL] for dtypes in (types.inputs, types.outputs)
    ]
    if not types.slots:  # a fused op: only a layer norm's statistics stay float32
        return floats[0], [
            position for position in floats[1] if "LayerNorm" not in node.op_type or position not in (1, 2)
        ]
    ins, outs = types.slots
    scales = 1 if node.op_type == "Resize" else None
    inputs = [position for position in floats[0] if HALF in ins[position].allowed and position != scales]
    groups = {ins[position].group for position in inputs}
    sets_type = node.op_type in ("Cast", "ConstantOfShape")
    return inputs, [position for position in floats[1] if outs[position].group in groups or sets_type]


def _store_in_half(value: ir.Value) -> bool:
    """Convert a constant where it lies. A weight is read only when the model is written."""
    producer, tensor = value.producer(), value.const_value
    if producer and producer.op_type == "Constant" and "sparse_value" not in producer.attributes:
        retarget(producer, HALF)
    elif tensor is not None and not producer and not value.is_graph_input():
        shape = ir.Shape(tensor.shape.numpy())
        value.const_value = ir.LazyTensor(lambda: _read_in_half(tensor), ir.DataType.FLOAT16, shape, name=value.name)
        value.dtype = ir.DataType.FLOAT16
    else:
        return False
    return True


def _read_in_half(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    result = ir.Tensor(converted(tensor, HALF))
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()
    return result


def _cast(editor: GraphEditor, value: ir.Value, dtype: str) -> ir.Value:
    """Beside where the value is made, so that every reader can share it."""
    producer, graph = value.producer(), value.graph
    cast = editor.new_node(value.name or "", "Cast", [value], to=int(data_type(dtype)))
    assert graph is not None
    if producer:
        producer.append(cast)
    else:
        graph.insert_before(graph[0], cast)
    return cast.outputs[0]


def convert(editor: GraphEditor, half: set[str]) -> None:
    nodes = [node for name, node in editor.nodes.items() if name in half]
    ends = {node: _ends(editor, node) for node in nodes}
    wanting: dict[ir.Value, set[tuple[ir.Node, int]]] = defaultdict(set)
    for node, (inputs, _) in ends.items():
        for position in inputs:
            if value := node.inputs[position]:
                wanting[value].add((node, position))
    made = {node.outputs[position] for node, (_, outputs) in ends.items() for position in outputs}
    for value, uses in wanting.items():
        alone = len(uses) == len(value.uses()) and not value.is_graph_output()
        if value not in made and not (alone and _store_in_half(value)):
            narrow = _cast(editor, value, HALF)
            for node, position in uses:
                node.replace_input_with(position, narrow)
    for node, (_, outputs) in ends.items():
        for position in outputs:
            _give_half(editor, node, position, wanting[node.outputs[position]])


def _give_half(editor: GraphEditor, node: ir.Node, position: int, uses: set[tuple[ir.Node, int]]) -> None:
    value = node.outputs[position]
    if len(uses) < len(value.uses()) or value.is_graph_output():
        editor.cast_output(node, position, HALF, FULL)
        for reader, place in uses:
            reader.replace_input_with(place, value)
    if node.op_type in ("Cast", "ConstantOfShape"):
        retarget(node, HALF)
    annotate(value, HALF)
