"""Lower the opset and the IR version. Needs ops that mean the same there, or that ONNX defines through such."""

from collections.abc import Sequence

from doctor.models.graphs import schemas, walk
from doctor.models.graphs.editor import CannotRewrite, GraphEditor
from doctor.strategies.repair.passes.kernels import spell_out
from probes.api.faults import Fault
from probes.onnx_graph.wire import lowest_ir_version


def _lower_nodes(editor: GraphEditor, own: int, lower: int) -> None:
    for name, proto in editor.source.nodes.items():
        if walk.domain_of(proto):
            continue
        dropped = schemas.attributes_to_drop(proto, own, lower)
        if dropped is None and not spell_out(editor, editor.nodes[name]):
            raise CannotRewrite(f"{editor.source.label(name)} ({proto.op_type}) has no form in opset {lower}")
        for attribute in dropped or ():
            del editor.nodes[name].attributes[attribute]


def apply(editor: GraphEditor, faults: Sequence[Fault]) -> None:
    model = editor.model
    for domain, _, most in (fault.limit for fault in faults if fault.limit):
        if domain == "ir":
            lowest = min(most, max(lowest_ir_version(editor.opset), 10))
            editor.note(f"Lowered the IR version from {model.ir_version} to {lowest}")
            model.ir_version = lowest
            continue
        own, model.opset_imports[domain] = model.opset_imports[domain], most
        editor.note(f"Lowered the {domain} opset from {own} to {most}".replace("  ", " "))
        if not domain:
            _lower_nodes(editor, own, most)
