"""Give Resize its scales in float32, as they were before a converter rounded them."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from doctor.models.graphs.editor import Builder, GraphEditor, small_constant
from probes.api.faults import Fault
from probes.runtime.sweep.scales import position_of_scales, unrounded

#: For each op that scales are assembled with: how many of its inputs hold them. None means all.
_CARRIERS = {"Concat": None, "Mul": None, "Div": None, "Identity": 1, "Reshape": 1, "Unsqueeze": 1, "Squeeze": 1}


def _exact(b: Builder, value: ir.Value, reach: int = 8) -> ir.Value:
    """The same small computation, done again in float32."""
    tensor, producer = small_constant(value), value.producer()
    if tensor is not None:
        return b.const(unrounded(tensor.numpy()))
    if not (producer and reach and producer.op_type in ("Cast", *_CARRIERS)):
        return b.cast(value)
    if producer.op_type == "Cast":
        assert producer.inputs[0]
        of_floats = "float" in (b.editor.types(producer).inputs[0] or "")
        return _exact(b, producer.inputs[0], reach - 1) if of_floats else b.cast(producer.inputs[0])
    carried = [_exact(b, item, reach - 1) for item in producer.inputs[: _CARRIERS[producer.op_type]] if item]
    attributes = {name: attribute.value for name, attribute in producer.attributes.items()}
    return b.op(producer.op_type, *carried, *producer.inputs[len(carried) :], **attributes)


def restore(editor: GraphEditor, node: ir.Node) -> None:
    position, builder = position_of_scales(len(node.inputs)), Builder(editor, node, "float32")
    scales = node.inputs[position]
    assert scales
    editor.set_input(node, position, _exact(builder, scales))
    node.prepend(builder.nodes)
    editor.note("Restored the scales of a resize to float32", node)


def apply(editor: GraphEditor, faults: Sequence[Fault]) -> None:
    for fault in faults:
        restore(editor, editor.nodes[fault.node])
