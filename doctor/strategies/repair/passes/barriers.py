"""Change a valid graph so that a faulty pass of the runtime no longer finds its pattern in it."""

from collections.abc import Callable, Iterator
from functools import partial

from doctor.models.graphs.editor import GraphEditor
from doctor.models.graphs.model import OnnxModel

#: The Max of one tensor is that tensor, and no optimizer removes it.
_TAKEN_BY_MAX = ("float32", "float64", "int32", "int64")
_MOST_OPS = 40


def _drop_identities(editor: GraphEditor) -> None:
    for node in list(editor.nodes.values()):
        if node.op_type == "Identity" and node.graph and node.inputs[0] and not node.outputs[0].is_graph_output():
            editor.note("Removed an Identity, which misled the runtime's optimizer", node)
            node.outputs[0].replace_all_uses_with(node.inputs[0])
            node.graph.remove(node, safe=True)


def _separate(op_type: str, editor: GraphEditor) -> None:
    for node in [node for node in editor.nodes.values() if node.op_type == op_type]:
        if editor.types(node).outputs[0] in _TAKEN_BY_MAX:
            editor.note(f"Put a Max of one input after each {op_type}, so that the runtime does not fuse it", node)
            editor.pass_output_through(node, 0, editor.new_node(node.name or "", "Max", [None]))


def rewrites(graph: OnnxModel, faulty_pass: str) -> Iterator[Callable[[GraphEditor], None]]:
    """Each leaves the results as they are. The ops that the pass is named after come first."""
    op_types = list(dict.fromkeys(node.op_type for node in graph.nodes.values()))
    if "Identity" in op_types:
        yield _drop_identities
    for op_type in sorted(op_types, key=lambda name: name not in faulty_pass)[:_MOST_OPS]:
        yield partial(_separate, op_type)
