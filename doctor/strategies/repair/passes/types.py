"""Mend what float16 converters break. Afterwards every node's types are those of ``Typing``."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from doctor.models.graphs import plan
from doctor.models.graphs.editor import Builder, CannotRewrite, GraphEditor, annotate, data_type, small_constant
from doctor.models.graphs.types import SETTERS
from doctor.models.graphs.walk import CONTROL_FLOW
from doctor.strategies.repair.passes import scales
from probes.api.faults import Fault
from probes.dtypes import FLOAT16_MAX, FLOATS
from probes.onnx_graph import types as spelling
from probes.runtime.sweep.scales import RESIZES, position_of_scales

_MASK = -1e8
_SMALLEST_HALF = 2.0**-24


def converted(tensor: ir.TensorProtocol, dtype: str) -> np.ndarray:
    """An integer keeps its value or is refused. A float never becomes infinity, nor an epsilon zero."""
    values, wanted = tensor.numpy(), data_type(dtype).numpy()
    if dtype == "float16" and values.dtype.kind == "f":
        if values.size == 1:
            values = np.sign(values) * np.maximum(np.abs(values), _SMALLEST_HALF)
        return np.where(np.isfinite(values), np.clip(values, -FLOAT16_MAX, FLOAT16_MAX), values).astype(wanted)
    if values.dtype.kind in "iu" and not np.array_equal(values.astype(wanted).astype(values.dtype), values):
        raise CannotRewrite(f"its constant does not fit {dtype}")
    return values.astype(wanted)


def retarget(node: ir.Node, dtype: str) -> None:
    """Make a Cast, a Constant or another setter give this type."""
    if node.op_type in ("Constant", "ConstantOfShape"):
        held = next(iter(node.attributes.values()), None)
        value = held.value if held and held.name == "value" else ir.tensor(np.array(held.value if held else [0.0]))
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", ir.tensor(converted(value, dtype)))
    else:
        name = "to" if node.op_type == "Cast" else "dtype"
        node.attributes[name] = ir.AttrInt64(name, int(data_type(dtype)))
    annotate(node.outputs[0], dtype)


def _too_large_for_half(tensor: ir.TensorProtocol) -> bool:
    """A hugely negative constant is a mask, for which the lowest float16 does as well."""
    values = tensor.numpy().astype(np.float64)
    return bool(((np.abs(values) > FLOAT16_MAX) & (values > _MASK) & np.isfinite(values)).any())


def _compute_wider(editor: GraphEditor, node: ir.Node, dtype: str) -> None:
    types = editor.types(node)
    inputs, outputs = plan.principal(types)
    for position in (position for position in inputs if node.inputs[position] and types.found[position] != dtype):
        editor.cast_input(node, position, dtype)
    for position in outputs:
        editor.cast_output(node, position, dtype, "float16")
    editor.note(f"Ran {node.op_type} in {dtype}, since float16 cannot hold its constant", node)


def _retype_inputs(editor: GraphEditor, node: ir.Node) -> None:
    types = editor.types(node)
    pairs = enumerate(zip(types.found, types.inputs, strict=True))
    clashes = [(position, found, wanted) for position, (found, wanted) in pairs if found and wanted and found != wanted]
    for position, found, wanted in clashes:
        tensor = small_constant(node.inputs[position])
        if wanted == "float16" and found in FLOATS and tensor is not None and _too_large_for_half(tensor):
            _compute_wider(editor, node, found)
            return
    for clash in clashes:
        _retype_input(editor, node, *clash)


def _retype_input(editor: GraphEditor, node: ir.Node, position: int, found: str, wanted: str) -> None:
    value = node.inputs[position]
    assert value
    if "(" in found + wanted:
        raise CannotRewrite("a sequence or an optional cannot be cast")
    if node.op_type in RESIZES and position == position_of_scales(len(node.inputs)):
        scales.restore(editor, node)
        return
    tensor, producer = small_constant(value), value.producer()
    lossy = wanted not in spelling.holders(found)
    if tensor is not None:
        builder = Builder(editor, node, wanted)
        editor.set_input(node, position, builder.const(converted(tensor, wanted)))
        node.prepend(builder.nodes)
    elif lossy and found not in FLOATS:
        raise CannotRewrite(f"a cast from {found} to {wanted} could change its values")
    elif producer and producer.op_type in SETTERS and len(value.uses()) == 1 and not value.is_graph_output():
        retarget(producer, wanted)
    else:
        editor.cast_input(node, position, wanted)
    loss = ", which loses precision" if lossy and found in FLOATS else ""
    editor.note(f"Changed an input from {found} to {wanted}{loss}", node)


def _retype_subgraphs(editor: GraphEditor, node: ir.Node) -> None:
    """What a branch or a loop's body gives must have the type that its node gives."""
    types = editor.types(node)
    for body in (attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH):
        arriving = {"Loop": [None, None, *types.inputs[2:]], "Scan": types.inputs}.get(node.op_type, [])
        for value, dtype in zip(body.inputs, arriving, strict=False):
            if dtype and "(" not in dtype:
                annotate(value, dtype)
        first = int(node.op_type == "Loop")
        for position, dtype in enumerate(types.outputs, first):
            if dtype in FLOATS and position < len(body.outputs):
                cast = editor.new_node(node.name or "", "Cast", [body.outputs[position]], to=int(data_type(dtype)))
                cast.outputs[0].type = ir.TensorType(data_type(dtype))
                body.append(cast)
                body.outputs[position] = cast.outputs[0]
    editor.note("Cast the results of subgraphs to one type", node)


def _refresh_annotations(editor: GraphEditor, blamed: set[str]) -> None:
    typing = editor.source.typing
    for value in (value for graph in editor.model.graphs() for value in graph.initializers.values()):
        if value.const_value is not None:
            value.dtype = value.const_value.dtype
    for name, node in editor.nodes.items():
        if name not in typing.of:  # a call of a local function
            continue
        for position, (value, dtype) in enumerate(zip(list(node.outputs), typing.of[name].outputs, strict=False)):
            if not dtype or "(" in dtype or value.dtype in (None, data_type(dtype)):
                continue
            if promised := typing.promised.get(value.name or ""):
                if dtype not in FLOATS and promised not in spelling.holders(dtype):
                    raise CannotRewrite(
                        f"a cast of the output '{value.name}' from {dtype} to {promised} could change its values"
                    )
                editor.cast_output(node, position, dtype, promised)
                editor.note(f"Cast an output to the {promised} that the model declares", node)
            else:
                annotate(value, dtype)
                editor.note("Corrected stale type annotations", node if name in blamed else None)


def apply(editor: GraphEditor, faults: Sequence[Fault]) -> None:
    typing = editor.source.typing
    for name, dtype in typing.retarget.items():
        retarget(editor.nodes[name], dtype)
        editor.note(
            f"Made a {editor.nodes[name].op_type} that a converter left behind give {dtype}", editor.nodes[name]
        )
    _refresh_annotations(editor, {fault.node for fault in faults})
    for node in (editor.nodes[fault.node] for fault in faults):
        _retype_inputs(editor, node)
        if node.op_type in CONTROL_FLOW:
            _retype_subgraphs(editor, node)
    if not editor.changes:
        editor.note("Corrected stale type annotations")


def drop_shapes(editor: GraphEditor, faults: Sequence[Fault]) -> None:
    for node in (editor.nodes[fault.node] for fault in faults):
        for value in node.outputs:
            value.shape = None
        editor.note("Dropped stale shape annotations", node)
