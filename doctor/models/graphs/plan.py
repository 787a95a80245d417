"""Write a model as a plan that a worker can run one node at a time, without the ``onnx`` package."""

import os
import pickle
from typing import IO, Any

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, numpy_helper

from doctor.models.graphs import schemas, walk, weights
from doctor.models.graphs.model import OnnxModel
from doctor.models.graphs.types import NodeTypes
from probes.onnx_graph import types as spelling
from probes.runtime.sweep.plan import Body, Plan, Step, Weight

_PLAIN = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING, AttributeProto.INTS, AttributeProto.FLOATS)


def principal(types: NodeTypes) -> tuple[list[int], list[int]]:
    """The positions of the inputs and the outputs that are in the type in which the op computes."""
    if not types.slots:
        return [position for position, dtype in enumerate(types.inputs) if dtype and dtype == types.inputs[0]], [0]
    ins, outs = types.slots
    groups = [slot.group for slot in ins if len(slot.allowed) > 1]
    group = next((name for name in groups if outs and name == outs[0].group), groups[0] if groups else "")
    return tuple([position for position, slot in enumerate(slots) if slot.group == group] for slots in (ins, outs))  # type: ignore[return-value]


class _Writer:
    def __init__(self, model: OnnxModel, store: IO[bytes], opset: int) -> None:
        self._model = model
        self._store = store
        self._opset = opset

    def _weight(self, name: str, tensor: TensorProto, node: str = "") -> Weight:
        dtype, shape = spelling.name_of(tensor.data_type), tuple(tensor.dims)
        if weights.is_external(tensor):
            place = self._model.external[name]
            return Weight(dtype, shape, None if place.problem() else place.path, place.offset, node)
        try:
            data = tensor.raw_data or (numpy_helper.to_array(tensor).tobytes() if dtype in spelling.NUMPY else None)
        except ValueError:  # it holds more or fewer values than its shape says
            data = None
        offset = self._store.tell()
        self._store.write(data or b"")
        return Weight(dtype, shape, None if data is None else self._store.name, offset, node)

    def _detached(self, node: NodeProto) -> bytes:
        """The node with names that say nothing of its place, so that equal nodes share a session."""
        copy = NodeProto(op_type=node.op_type, domain=walk.domain_of(node), name=node.op_type)
        copy.input.extend(name and f"in{position}" for position, name in enumerate(node.input))
        copy.output.extend(name and f"out{position}" for position, name in enumerate(node.output))
        version = self._model.opsets.get("", 0)
        is_lowered = not copy.domain and self._opset < version
        dropped = schemas.attributes_to_drop(node, version, self._opset) if is_lowered else None
        copy.attribute.extend(attribute for attribute in node.attribute if attribute.name not in (dropped or ()))
        return copy.SerializeToString()

    def _step(self, node: NodeProto) -> Step:
        types, subgraphs = self._model.typing.of[node.name], walk.bodies(node)
        is_old_scan = node.op_type == "Scan" and self._opset <= 8
        interpreted = node.op_type in walk.CONTROL_FLOW and not walk.domain_of(node) and not is_old_scan
        attributes = [item for item in node.attribute if item.type in _PLAIN and (interpreted or walk.domain_of(node))]
        return Step(
            node.name,
            node.op_type,
            walk.domain_of(node),
            b"" if interpreted else self._detached(node),
            list(node.input),
            list(node.output),
            types.inputs,
            types.outputs,
            types.guessed,
            principal(types)[0],
            {item.name: onnx.helper.get_attribute_value(item) for item in attributes},
            {name: self.body(body) for name, body in subgraphs.items() if interpreted},
            walk.captured(node) if subgraphs else [],
        )

    def body(self, graph: GraphProto) -> Body:
        stored = {tensor.name: self._weight(tensor.name, tensor) for tensor in graph.initializer}
        steps = []
        for node in graph.node:
            if node.op_type == "Constant" and node.output and node.attribute and node.attribute[0].name == "value":
                stored[node.output[0]] = self._weight(node.output[0], node.attribute[0].t, node.name)
            else:
                steps.append(self._step(node))
        return Body([value.name for value in graph.input], [value.name for value in graph.output], stored, steps)


def write(model: OnnxModel, folder: str, opsets: dict[str, int] | None = None) -> str:
    """``opsets`` replaces the model's own, for a runtime that does not know those. Gives the plan's path."""
    used = {**model.opsets, **(opsets or {})}
    path = os.path.join(folder, f"{os.urandom(6).hex()}.plan")
    with open(f"{path}.weights", "wb") as store:
        plan: Any = Plan(_Writer(model, store, used.get("", 0)).body(model.proto.graph), used, model.opsets)
    with open(path, "wb") as file:
        pickle.dump(plan, file, protocol=4)
    return path
