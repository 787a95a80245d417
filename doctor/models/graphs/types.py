"""Work out the type of every value, and find every node whose types do not fit.

A runtime stops at the first such node. This goes on as if each fault were mended, so that it
neither hides a later one nor gets a healthy node blamed. Types are spelled as in
``probes.onnx_graph.types``; None is one that cannot be known.
"""

from __future__ import annotations

from collections import ChainMap, Counter, defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import onnx
from onnx import GraphProto, NodeProto, TypeProto

from doctor.models.graphs import schemas, walk
from doctor.models.graphs.schemas import Slot, Slots
from probes.dtypes import FLOATS
from probes.onnx_graph import types as spelling
from probes.onnx_graph.wire import type_proto
from probes.reference.fused import FUSED

#: An attribute, and no input, says what type these give.
SETTERS = (
    "Cast",
    "Constant",
    "ConstantOfShape",
    "EyeLike",
    "RandomNormal",
    "RandomUniform",
    "RandomNormalLike",
    "RandomUniformLike",
)
_PREFERRED = ("float32", "int64", "bool")


class Known(NamedTuple):
    type: str | None
    #: A weight, or the result of a setter: what a converter is most likely to have missed.
    settable: bool = False
    #: Assumed, behind an op that has no schema here. It is never held against a node.
    guessed: bool = False


class NodeTypes(NamedTuple):
    """``inputs`` and ``outputs`` are as they should be. ``found`` is what the inputs are."""

    inputs: list[str | None]
    outputs: list[str | None]
    found: list[str | None]
    slots: Slots | None
    guessed: bool


class _Surroundings(NamedTuple):
    """Of a graph's nodes: the values so far, the annotations, and who reads each value."""

    scope: ChainMap[str, Known]
    declared: dict[str, str | None]
    readers: dict[str, list[NodeProto]]


def spelled(proto: TypeProto) -> str | None:
    kind = proto.WhichOneof("value")
    if kind == "tensor_type":
        return spelling.name_of(proto.tensor_type.elem_type) if proto.tensor_type.elem_type else None
    inner = spelled(getattr(proto, kind).elem_type) if kind in ("sequence_type", "optional_type") else None
    return inner and f"{'seq' if kind == 'sequence_type' else 'optional'}({inner})"


def _float_first(candidates: Sequence[Known]) -> str | None:
    """Among types that clash: that of a computed value, and in doubt the narrower float."""
    return min(candidates, key=lambda known: (known.guessed, known.settable, "16" not in (known.type or ""))).type


class Typing:
    def __init__(self, graph: GraphProto, opsets: dict[str, int], seen: dict[str, str] | None = None) -> None:
        """``seen`` has the types that a run showed for the results of ops that have no schema here."""
        self._seen = seen or {}
        self._opsets = opsets
        self.of: dict[str, NodeTypes] = {}
        #: By node: what is wrong with its types.
        self.faults: dict[str, list[str]] = defaultdict(list)
        #: By node: the values that it reads and that nothing gives.
        self.dangling: dict[str, list[str]] = defaultdict(list)
        #: By setter node: the type that its attribute should name.
        self.retarget: dict[str, str] = {}
        #: By graph output: the type that the model promises and its producer does not give.
        self.promised: dict[str, str] = {}
        self._inferred: dict[tuple[object, ...], list[str | None]] = {}
        self._outputs = {value.name for value in graph.output}
        amounts: Counter[str] = Counter()
        for tensor in graph.initializer:
            amounts[spelling.name_of(tensor.data_type)] += prod(tensor.dims)
        self._usual = next((dtype for dtype, _ in amounts.most_common() if dtype in FLOATS), None)
        self._graph(graph, ChainMap(), [])

    def _slots(self, node: NodeProto) -> Slots | None:
        domain = walk.domain_of(node)
        return schemas.slots_of(node.op_type, domain, self._opsets.get(domain, 1), len(node.input), len(node.output))

    def _graph(
        self, graph: GraphProto, outer: ChainMap[str, Known], arriving: Sequence[str | None]
    ) -> list[str | None]:
        stored = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
        scope = outer.new_child({tensor.name: Known(spelling.name_of(tensor.data_type), True) for tensor in stored})
        for value, given in zip(graph.input, [*arriving, *[None] * len(graph.input)], strict=False):
            scope.maps[0].setdefault(value.name, Known(given or spelled(value.type)))
        declared = {value.name: spelled(value.type) for value in (*graph.value_info, *graph.input, *graph.output)}
        readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                readers[name].append(node)
        for tensor in graph.initializer:
            if readers[tensor.name] and declared.get(tensor.name) not in (None, scope[tensor.name].type):
                self._stale(readers[tensor.name][0], tensor.name, declared[tensor.name], scope[tensor.name].type)
        for node in graph.node:
            self._node(node, _Surroundings(scope, declared, readers))
        return [scope.get(value.name, Known(None)).type for value in graph.output]

    def _stale(self, node: NodeProto, value: str, declared: str | None, actual: str | None) -> None:
        self.faults[node.name].append(f"'{value}' is {actual}, and is annotated {declared}")

    def _node(self, node: NodeProto, around: _Surroundings) -> None:
        scope, declared, _ = around
        if lacking := [name for name in node.input if name and name not in scope]:
            self.dangling[node.name] = lacking
        found = [scope.get(name, Known(None)) for name in node.input]
        noted = [declared.get(name) for name in node.output]
        slots = self._slots(node)
        inputs = self._fit(node, slots, found, around) if slots else [known.type for known in found]
        outputs = self._control_flow(node, scope, inputs, noted) or self._results(node, slots, inputs)
        guessed = any(known.guessed for known in found)
        for position, name in enumerate(node.output):
            if outputs[position] is None:
                likely = [*(dtype for dtype in inputs if dtype in FLOATS), *inputs, None]
                outputs[position] = noted[position] or self._seen.get(name) or (None if slots else likely[0])
                keeps_type = position == 0 and node.domain == "com.microsoft" and node.op_type in FUSED and not guessed
                is_certain = noted[position] or name in self._seen or keeps_type
                scope[name] = Known(outputs[position], guessed=not is_certain)
                continue
            if noted[position] not in (None, outputs[position]):
                outputs[position] = (
                    noted[position] if guessed else self._settle(node, name, noted[position], outputs[position], around)
                )
            is_setter = node.op_type in SETTERS
            scope[name] = Known(outputs[position], is_setter, guessed and not noted[position] and not is_setter)
        scope.maps[0].pop("", None)
        certain = [None if known.guessed else known.type for known in found]
        self.of[node.name] = NodeTypes(inputs, outputs, certain, slots, guessed)

    def _fit(self, node: NodeProto, slots: Slots, found: list[Known], around: _Surroundings) -> list[str | None]:
        """The types that the inputs should have, which are those that they have unless that is invalid."""
        wanted = [known.type for known in found]
        groups: dict[str, list[int]] = defaultdict(list)
        for position, slot in enumerate(slots[0]):
            if node.input[position]:
                groups[slot.group].append(position)
        domain = walk.domain_of(node)
        current = schemas.knows(domain, self._opsets.get(domain, 1))
        for group, members in groups.items():
            if not current and any(found[member].type not in spelling.NUMPY for member in members):
                continue  # new opsets mostly admit new types
            slot = slots[0][members[0]]
            valid = [found[member] for member in members if found[member].type in slot.allowed]
            results = [name for out, name in zip(slots[1], node.output, strict=True) if out.group == group]
            clash = results and len({known.type for known in valid}) > 1
            promised = [around.declared.get(results[0]) or self._expected(results[0], around)] if clash else []
            sure = [known for known in valid if known.type in promised and not known.guessed]
            types = [found[member].type for member in members]
            chosen = _float_first(sure or valid) if valid else self._instead(slot, types)
            for member in members:
                if found[member].type not in (None, chosen) and not found[member].guessed:
                    is_allowed = found[member].type in slot.allowed
                    need = f"its other inputs are {chosen}" if is_allowed else "the op does not take that"
                    self.faults[node.name].append(
                        f"its input {slots[0][member].name} is {found[member].type}, and {need}"
                    )
                wanted[member] = chosen
        return wanted

    @staticmethod
    def _instead(slot: Slot, found: list[str | None]) -> str | None:
        """An allowed type that can hold what was found."""
        dtype = next(filter(None, found), None)
        if dtype is None:
            return next(iter(slot.allowed)) if len(slot.allowed) == 1 else None
        options = (*spelling.holders(dtype), *_PREFERRED, *sorted(slot.allowed))
        return next((option for option in options if option in slot.allowed), None)

    def _results(self, node: NodeProto, slots: Slots | None, inputs: list[str | None]) -> list[str | None]:
        if not slots:
            return [None] * len(node.output)
        bound = {slot.group: dtype for slot, dtype in zip(slots[0], inputs, strict=True) if dtype}
        outputs = [
            bound.get(slot.group) or (next(iter(slot.allowed)) if len(slot.allowed) == 1 else None) for slot in slots[1]
        ]
        if None in outputs:
            outputs = [known or inferred for known, inferred in zip(outputs, self._infer(node, inputs), strict=True)]
        return outputs

    def _infer(self, node: NodeProto, inputs: list[str | None]) -> list[str | None]:
        """Ask ONNX, for the ops whose result type an attribute decides."""
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type in SETTERS and "value" in attributes:
            return [spelling.name_of(attributes["value"].t.data_type)]
        if node.op_type == "Cast" and "to" in attributes:
            return [spelling.name_of(attributes["to"].i)]
        settings = [(name, attribute.type, attribute.i) for name, attribute in attributes.items()]
        key = (node.op_type, len(node.output), *inputs, *settings)
        if key not in self._inferred:
            domain = walk.domain_of(node)
            schema = schemas.schema_of(node.op_type, domain, self._opsets.get(domain, 1))
            typed = zip(node.input, inputs, strict=True)
            given = {name: TypeProto.FromString(type_proto(dtype)) for name, dtype in typed if dtype}
            try:
                results = onnx.shape_inference.infer_node_outputs(schema, node, given)
            except Exception:  # it raises several kinds for a node that it cannot follow
                results = {}
            self._inferred[key] = [spelled(results[name]) if name in results else None for name in node.output]
        return list(self._inferred[key])

    def _expected(self, name: str, around: _Surroundings, reach: int = 12) -> str | None:
        """The type that suits the nodes further on, going by the first of them that says anything."""
        for reader in around.readers.get(name, ())[:3] if reach else ():
            if not (slots := self._slots(reader)):
                continue
            slot = slots[0][list(reader.input).index(name)]
            alike = [
                [value for value, other in zip(*side, strict=True) if other.group == slot.group and value != name]
                for side in ((reader.input, slots[0]), (reader.output, slots[1]))
            ]
            beside = [around.scope.get(value) or Known(around.declared.get(value)) for value in (*alike[0], *alike[1])]
            # A constant unlike most weights may be the same fault again, and is no witness.
            said = [known.type for known in beside if not known.settable or self._usual in (None, known.type)]
            only = [*slot.allowed] if len(slot.allowed) == 1 else []
            if found := next(filter(None, (*only, *said)), None):
                return found
            if alike[1]:
                return self._expected(alike[1][0], around, reach - 1)
        return None

    def _settle(
        self, node: NodeProto, name: str, noted: str | None, actual: str | None, around: _Surroundings
    ) -> str | None:
        """An annotation contradicts its node. Either it is stale, or a setter was left behind."""
        assert noted
        self._stale(node, name, noted, actual)
        if node.op_type in SETTERS and self._expected(name, around) != actual:
            self.retarget[node.name] = noted
            return noted
        if name in self._outputs:
            self.promised[name] = noted
        return actual

    def _control_flow(
        self, node: NodeProto, scope: ChainMap[str, Known], inputs: list[str | None], noted: list[str | None]
    ) -> list[str | None] | None:
        subgraphs = walk.bodies(node)
        if not subgraphs:
            return None
        by_op = {"Loop": ["int64", "bool", *inputs[2:]], "Scan": inputs if self._opsets.get("", 0) > 8 else []}
        arriving = by_op.get(node.op_type, [])
        results = [self._graph(body, scope, arriving) for body in subgraphs.values()]
        for body in subgraphs.values():
            for value, given in zip(body.input, arriving, strict=False):
                if given and spelled(value.type) not in (None, given):
                    self._stale(node, value.name, spelled(value.type), given)
        if node.op_type not in walk.CONTROL_FLOW:
            return [None] * len(node.output)
        outputs = [*results[0][node.op_type == "Loop" :], *[None] * len(node.output)][: len(node.output)]
        # What a branch gives must match the other branch, and what a loop carries must come back alike.
        scanned = next((attribute.i for attribute in node.attribute if attribute.name == "num_scan_inputs"), 0)
        carried = len(inputs) - scanned
        expected = {"If": results[-1], "Loop": inputs[2:], "Scan": arriving[:carried]}[node.op_type]
        for position, (one, other) in enumerate(zip(outputs, expected, strict=False)):
            if one and other and one != other:
                self.faults[node.name].append(f"its result {position} is {one} one way and {other} the other")
                is_declared = node.op_type == "If" and noted[position] in (one, other)
                outputs[position] = noted[position] if is_declared else other
        return outputs
