"""A model open for editing, and the means to put new nodes in the place of an old one."""

from __future__ import annotations

import copy
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from doctor.models.graphs import walk
from doctor.models.graphs.model import OnnxModel
from doctor.models.graphs.types import NodeTypes
from probes.onnx_graph import types as spelling

#: protobuf cannot write a file of 2 GB.
_LARGEST_INLINE = 1_900_000_000
_SMALL = 1 << 16


class CannotRewrite(Exception):
    """This node is beyond the pass that was given it. The message says why."""


def data_type(dtype: str) -> ir.DataType:
    return ir.DataType(spelling.code_of(dtype))


def annotate(value: ir.Value, dtype: str) -> None:
    if value.type is not None:
        value.dtype = data_type(dtype)


def small_constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    tensor = None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return tensor if tensor is not None and tensor.size <= _SMALL else None


def _has_map(kind: onnx.TypeProto) -> bool:
    return kind.HasField("map_type") or kind.sequence_type.elem_type.HasField("map_type")


def _without_types(proto: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    if names:
        proto = copy.deepcopy(proto)
        for value in (*proto.graph.output, *proto.graph.value_info):
            if value.name in names:
                value.ClearField("type")
    return proto


class GraphEditor:
    """``shapes`` has the shapes that values had in a run. With ``flat``, local functions are inlined."""

    def __init__(self, source: OnnxModel, shapes: dict[str, list[int]] | None = None, flat: bool = False) -> None:
        self.source = source
        proto = source.proto if flat else source.with_functions
        #: onnx-ir cannot hold the type of a map, so those values go without one until the model is saved.
        self._maps = {
            one.name: one.type for one in (*proto.graph.output, *proto.graph.value_info) if _has_map(one.type)
        }
        self.model = ir.serde.deserialize_model(_without_types(proto, self._maps))
        self.nodes = {node.name or "": node for node in self.model.graph.all_nodes()}
        self._shapes = shapes or {}
        self._taken = {*source.nodes, *(name for node in source.nodes.values() for name in node.output)}
        self._taken.update(name for graph in walk.graphs(source.proto.graph) for name in walk.given_names(graph))
        self._counts: dict[str, int] = defaultdict(int)
        self._detached: list[ir.Value] = []
        #: What was done, each with the nodes that it was done to.
        self.changes: dict[str, list[str]] = defaultdict(list)
        if flat and source.inlined:
            self.changes["Inlined the local functions, to reach the nodes in them"] = []
        self._find_weights()

    def _find_weights(self) -> None:
        """onnx-ir refuses the hub cache's links, so it gets the places that were already resolved and vetted."""

        def found(name: str | None, tensor: Any) -> Any:
            place = self.source.external.get(name or "")
            if place is None or not isinstance(tensor, ir.ExternalTensor):
                return tensor
            folder, file = os.path.split(place.path)
            return ir.ExternalTensor(
                file, place.offset, place.length, tensor.dtype, shape=tensor.shape, name=tensor.name, base_dir=folder
            )

        for value in (value for graph in self.model.graphs() for value in graph.initializers.values()):
            value.const_value = found(value.name, value.const_value)
        for node in self.nodes.values():
            holds_tensor = node.op_type == "Constant" and "value" in node.attributes
            if holds_tensor and node.outputs[0].name in self.source.external:
                weight = found(node.outputs[0].name, node.attributes["value"].value)
                node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(np.array(weight.numpy())))

    @property
    def opset(self) -> int:
        return int(self.model.opset_imports.get("", 0))

    def types(self, node: ir.Node) -> NodeTypes:
        return self.source.typing.of[node.name or ""]

    def rank(self, value: ir.Value) -> int | None:
        shape = self._shapes.get(value.name or "", value.shape)
        return None if shape is None else len(shape)

    def fresh(self, stem: str) -> str:
        """A name that no node and no value has."""
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def note(self, summary: str, node: ir.Node | None = None) -> None:
        self.changes[summary].extend([self.source.label(node.name or "")] if node else [])

    def new_node(
        self, stem: str, op_type: str, inputs: Sequence[ir.Value | None], outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        node = ir.node(op_type, inputs, attributes, num_outputs=outputs, name=self.fresh(f"{stem}/{op_type}"))
        for value in node.outputs:
            value.name = self.fresh(f"{node.name}_output")
        return node

    def set_input(self, node: ir.Node, position: int, value: ir.Value) -> None:
        self._detached.extend(filter(None, [node.inputs[position]]))
        node.replace_input_with(position, value)

    def cast_input(self, node: ir.Node, position: int, dtype: str) -> None:
        cast = self.new_node(node.name or "", "Cast", [node.inputs[position]], to=int(data_type(dtype)))
        node.prepend(cast)
        node.replace_input_with(position, cast.outputs[0])

    def cast_output(self, node: ir.Node, position: int, now: str, wanted: str) -> None:
        """The node gives ``now``. All who read that output, under its old name, get ``wanted``."""
        value, cast = node.outputs[position], self.new_node(node.name or "", "Cast", [None], to=int(data_type(wanted)))
        self.pass_output_through(node, position, cast)
        annotate(value, now)
        annotate(cast.outputs[0], wanted)

    def pass_output_through(self, node: ir.Node, position: int, follower: ir.Node) -> None:
        """``follower`` is a new node with one input, and gives that output under its old name."""
        value, spare = node.outputs[position], follower.outputs[0].name
        node.append(follower)
        self.hand_over(value, follower.outputs[0])
        value.name = spare
        follower.replace_input_with(0, value)

    def hand_over(self, old: ir.Value, new: ir.Value) -> None:
        new.name, new.shape = old.name, old.shape
        new.type = None if old.dtype is None else ir.TensorType(old.dtype)
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def replace(self, node: ir.Node, nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> None:
        """``results`` takes the place of the node's outputs, as far as it goes."""
        if any(value.uses() or value.is_graph_output() for value in node.outputs[len(results) :]):
            raise CannotRewrite(f"its output {len(results)} or a later one is used, and has no standard form")
        assert node.graph is not None
        node.prepend(nodes)
        for old, new in zip(node.outputs, results, strict=False):
            if old.name:
                self.hand_over(old, new)
        self._detached.extend(filter(None, node.inputs))
        node.graph.remove(node, safe=True)

    def _tidy(self) -> None:
        """Drop the constants and casts that the changes left unused, and only those."""
        for value in self._detached:
            producer, graph = value.producer(), value.graph
            if value.uses() or value.is_graph_output() or value.is_graph_input() or graph is None:
                continue
            if producer is None:
                graph.initializers.pop(value.name or "", None)
            elif producer.op_type in ("Constant", "Cast", "Concat", "Identity"):
                self._detached.extend(filter(None, producer.inputs))
                graph.remove(producer, safe=True)
        used = {"", *(node.domain for node in self.model.graph.all_nodes())}
        for domain in [] if self.model.functions else set(self.model.opset_imports) - used:
            del self.model.opset_imports[domain]

    def save(self, path: str, data_name: str) -> None:
        """Weights that were in another file, or that would not fit in this one, go to ``data_name`` beside it."""
        self._tidy()
        apart = bool(self.source.external) or self.source.size > _LARGEST_INLINE
        data_file = data_name if apart else None
        ir.save(self.model, path, format="protobuf", external_data=data_file, size_threshold_bytes=1024)
        if self._maps:
            saved = onnx.load(path, "protobuf", load_external_data=False)
            for value in (value for value in saved.graph.output if value.name in self._maps):
                value.type.CopyFrom(self._maps[value.name])
            onnx.save(saved, path, "protobuf")


class Builder:
    """Writes the nodes that replace one node: ``b.Add(x, 1.0)``.

    A float is a constant in the node's dtype, and an integer or a list of them is an int64 constant.
    """

    def __init__(self, editor: GraphEditor, node: ir.Node, dtype: str) -> None:
        self.editor, self.node, self.dtype = editor, node, dtype
        self.nodes: list[ir.Node] = []

    def const(self, values: Any, dtype: str | None = None) -> ir.Value:
        array = np.asarray(values).astype(data_type(dtype or self.dtype).numpy())
        return self.op("Constant", value=ir.tensor(array))

    def _values(self, inputs: Sequence[Any]) -> Iterator[ir.Value | None]:
        for item in inputs:
            plain = item is not None and not isinstance(item, ir.Value)
            yield self.const(item, None if np.asarray(item).dtype.kind == "f" else "int64") if plain else item

    def op(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        values = list(self._values(inputs))
        self.nodes.append(self.editor.new_node(self.node.name or "", op_type, values, outputs, **attributes))
        return self.nodes[-1].outputs[0] if outputs == 1 else self.nodes[-1].outputs

    def __getattr__(self, op_type: str) -> Any:
        return lambda *inputs, **attributes: self.op(op_type, *inputs, **attributes)

    def cast(self, value: ir.Value, dtype: str | None = None) -> ir.Value:
        return self.op("Cast", value, to=int(data_type(dtype or self.dtype)))

    def plus(self, value: ir.Value, *others: ir.Value | None) -> ir.Value:
        for other in filter(None, others):
            value = self.op("Add", value, other)
        return value

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """Of shape [1]."""
        return self.op("Gather", self.op("Shape", value), [axis])

    def mean(self, value: ir.Value) -> ir.Value:
        """Over the last axis, which opset 18 made an input."""
        return (
            self.op("ReduceMean", value, [-1]) if self.editor.opset >= 18 else self.op("ReduceMean", value, axes=[-1])
        )
