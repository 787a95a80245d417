"""Get round a node that the target cannot run: by standard ops, by a cast, or by another formulation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from doctor.models.graphs import functions, plan, schemas
from doctor.models.graphs.editor import Builder, CannotRewrite, GraphEditor
from doctor.strategies.repair.passes import fused
from probes.api.faults import Fault
from probes.dtypes import FLOATS
from probes.onnx_graph import types as spelling
from probes.onnx_graph.expression import MICROSOFT
from probes.onnx_graph.wire import type_proto


def _clip(b: Builder, x: ir.Value, low: ir.Value | None = None, high: ir.Value | None = None) -> list[ir.Value]:
    x = b.Where(b.Less(x, low), low, x) if low else b.Identity(x)
    return [b.Where(b.Greater(x, high), high, x) if high else x]


def _extreme(comparison: str) -> fused.Rewrite:
    def rewrite(b: Builder, best: ir.Value, *others: ir.Value) -> list[ir.Value]:
        for other in others:
            best = b.Where(b.op(comparison, other, best), other, best)
        return [b.Identity(best)]

    return rewrite


#: Exact in every dtype, so they serve int64, for which no wider type exists.
FORMULATIONS: dict[str, fused.Rewrite] = {
    "Relu": lambda b, x: [b.Max(x, b.const(0))],
    "Clip": _clip,
    "Max": _extreme("Greater"),
    "Min": _extreme("Less"),
    "Neg": lambda b, x: [b.Sub(b.const(0), x)],
    "Abs": lambda b, x: [b.Max(x, b.Neg(x))],
    "Gemm": lambda b, x, y, z=None, **given: _gemm(b, x, y, z, **given),
}


def _gemm(b: Builder, x: ir.Value, y: ir.Value, z: ir.Value | None, **given: float) -> list[ir.Value]:
    factors = [given.get("alpha", 1.0), given.get("beta", 1.0)]
    if b.dtype not in FLOATS and any(factor != int(factor) for factor in factors):
        raise CannotRewrite("it scales integers by a fraction")
    operands = [b.Transpose(value) if given.get(flag) else value for value, flag in ((x, "transA"), (y, "transB"))]
    product = b.MatMul(*operands)
    terms: list[Any] = [
        term if term is None or factor == 1 else b.Mul(term, b.const(factor))
        for term, factor in zip((product, z), factors, strict=True)
    ]
    return [b.plus(*terms)]


def _rewrite(editor: GraphEditor, node: ir.Node, rewrite: fused.Rewrite) -> None:
    types = editor.types(node)
    dtype = types.inputs[next(iter(plan.principal(types)[0]), 0)]
    if dtype is None:
        raise CannotRewrite("the type of its input is not known")
    builder = Builder(editor, node, dtype)
    try:
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        results = rewrite(builder, *node.inputs, **attributes)
    except (TypeError, KeyError) as error:
        raise CannotRewrite(f"it has inputs or attributes that its op does not define ({error})") from error
    editor.replace(node, builder.nodes, results)


def _definition(editor: GraphEditor, node: ir.Node) -> list[onnx.NodeProto] | None:
    """The nodes by which ONNX itself defines the op, if it does."""
    proto = ir.serde.serialize_node(node)
    schema = None if node.domain else schemas.schema_of(node.op_type, "", editor.source.opsets[""])
    if schema is None:
        return None
    if schema.has_context_dependent_function:
        shapes = [
            None if value is None or (rank := editor.rank(value)) is None else [-1] * rank for value in node.inputs
        ]
        given = [_loose_type(dtype, shape) for dtype, shape in zip(editor.types(node).inputs, shapes, strict=True)]
        body = onnx.FunctionProto.FromString(schema.get_context_dependent_function(proto.SerializeToString(), given))
    else:
        body = schema.function_body if schema.has_function else None
    if not body or not body.node:
        return None
    expanded = functions.expand(proto, body, schemas.defaults_of(schema))
    written_at = next((opset.version for opset in body.opset_import if not opset.domain), editor.opset)
    for inner in expanded:
        dropped = schemas.attributes_to_drop(inner, written_at, editor.opset) or []
        for attribute in [attribute for attribute in inner.attribute if attribute.name in dropped]:
            inner.attribute.remove(attribute)
    return expanded


def _loose_type(dtype: str | None, shape: list[int] | None) -> bytes:
    if not dtype or "(" in dtype:
        return type_proto(dtype) if dtype else b""
    return onnx.helper.make_tensor_type_proto(
        spelling.code_of(dtype), shape and [None] * len(shape)
    ).SerializeToString()


def spell_out(editor: GraphEditor, node: ir.Node) -> bool:
    """Replace a node by its op's definition. False if ONNX gives none."""
    definition = _definition(editor, node)
    if definition is None or any(
        attribute.type == onnx.AttributeProto.GRAPH for inner in definition for attribute in inner.attribute
    ):
        return False
    known: dict[str, ir.Value | None] = {"": None, **{value.name or "": value for value in node.inputs if value}}
    nodes = []
    for inner in definition:
        inputs = [known[name] for name in inner.input]
        nodes.append(editor.new_node(node.name or "", inner.op_type, inputs, len(inner.output)))
        for attribute in inner.attribute:
            nodes[-1].attributes[attribute.name] = ir.serde.deserialize_attribute(attribute)
        known.update((name, value) for name, value in zip(inner.output, nodes[-1].outputs, strict=True) if name)
    editor.note(f"Spelled out {node.op_type} as ONNX defines it", node)
    editor.replace(node, nodes, [known.get(value.name or "") for value in node.outputs])  # type: ignore[misc]
    return True


def _in_dtype(editor: GraphEditor, node: ir.Node, dtype: str) -> None:
    types = editor.types(node)
    inputs, outputs = plan.principal(types)
    own = types.inputs[inputs[0]]
    assert own
    for position in (position for position in inputs if node.inputs[position]):
        editor.cast_input(node, position, dtype)
    for position in (position for position in outputs if node.outputs[position].name):
        editor.cast_output(node, position, dtype, own)
    loss = "" if dtype in spelling.holders(own) or own == "uint64" else ", which loses precision"
    editor.note(f"Ran {node.op_type} in {dtype} in place of {own}{loss}", node)


def _rewrite_for_target(editor: GraphEditor, node: ir.Node, works_as: str | None) -> None:
    types = editor.types(node)
    own = next((types.inputs[position] for position in plan.principal(types)[0]), None)
    if node.domain == MICROSOFT and node.op_type in fused.REWRITES:
        editor.note(f"Rewrote {node.op_type} as standard ops", node)
        _rewrite(editor, node, fused.REWRITES[node.op_type])
    elif works_as and works_as in spelling.holders(own or ""):
        _in_dtype(editor, node, works_as)
    elif not node.domain and node.op_type in FORMULATIONS and editor.opset >= 11:
        editor.note(f"Formulated {node.op_type} in {own} through other ops", node)
        _rewrite(editor, node, FORMULATIONS[node.op_type])
    elif works_as:
        _in_dtype(editor, node, works_as)
    elif not spell_out(editor, node):
        raise CannotRewrite("it runs in no dtype that holds its values, and has no other formulation")


def apply(editor: GraphEditor, faults: Sequence[Fault]) -> None:
    for fault in faults:
        try:
            _rewrite_for_target(editor, editor.nodes[fault.node], fault.works_as)
        except CannotRewrite as error:
            raise CannotRewrite(f"{fault.label} ({fault.op}): {error}") from None
