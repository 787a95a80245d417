"""An ONNX file, read without its external weights and made ready for analysis."""

import os
import re
from collections import Counter
from functools import cached_property
from math import prod
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from doctor import files
from doctor.file_types import what_it_is
from doctor.models.graphs import functions, walk, weights
from doctor.models.graphs.types import Typing
from matrix.errors import UsageError
from probes.api.models import TensorSpec
from probes.dtypes import FLOATS, HALVES
from probes.onnx_graph.inputs import inputs_of, spec_of
from probes.onnx_graph.types import name_of

MOST_NODES = 1_000_000
DEEPEST = 64
_REMARKS = ("doc_string", "producer_", "metadata_props", "denotation")
_QUANTIZED = ("Quantize", "Dequantize", "DynamicQuantize", "QLinear", "MatMulInteger", "ConvInteger", "MatMulNBits")


def _parse(path: str) -> onnx.ModelProto:
    data = files.read_bytes(path, 1 << 31 if os.path.isfile(path) and os.path.getsize(path) >> 31 else -1)
    try:
        proto = onnx.ModelProto.FromString(data)
    except (DecodeError, RecursionError, UnicodeDecodeError) as error:
        if "depth" in str(error).lower():
            raise UsageError(
                f"{path} nests its subgraphs too deep: the limit is {DEEPEST}, and protobuf reads about 30."
            ) from None
        proto = onnx.ModelProto()
    if not (proto.HasField("graph") and proto.opset_import and proto.graph.output):
        cut_off = "it is cut off or damaged" if data[:1] == b"\x08" else "it is another kind of file"
        raise UsageError(f"{path} is not an ONNX model: {what_it_is(data[:1024]) or cut_off}.")
    return proto


def _all_names_are_text(message: Any) -> bool:
    """protobuf hands over a string that is not UTF-8 as bytes. Only in a remark does that do no harm."""
    if isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
        return isinstance(message.name, str) and all(map(_all_names_are_text, message.external_data))
    for field, value in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and not field.name.startswith(_REMARKS):
            items = [value] if isinstance(value, str | bytes | Message) else value
            if not all(
                isinstance(item, str) or (isinstance(item, Message) and _all_names_are_text(item)) for item in items
            ):
                return False
    return True


def _depth(graph: onnx.GraphProto) -> int:
    return max((1 + _depth(body) for node in graph.node for body in walk.bodies(node).values()), default=0)


def _enforce_limits(path: str, proto: onnx.ModelProto) -> None:
    try:
        size = len(proto.graph.node)
        size = size if size > MOST_NODES else functions.expanded_size(proto, DEEPEST)
        too_deep = size <= MOST_NODES and _depth(proto.graph) > DEEPEST
    except RecursionError:
        too_deep = True
    if too_deep:
        raise UsageError(f"{path} nests its subgraphs or functions deeper than the limit of {DEEPEST}.")
    if size > MOST_NODES:
        raise UsageError(f"{path} has {size:,} nodes, and the limit is {MOST_NODES:,}.")


def _name_uniquely(graph: onnx.GraphProto) -> dict[str, str]:
    """Gives, for each node that had to share its name, that name."""
    everyone = list(walk.nodes(graph.node))
    taken = {node.name for node in everyone}
    seen: set[str] = set()
    labels = {}
    for position, node in enumerate(everyone):
        if not node.name or node.name in seen:
            name = f"{node.name or node.op_type}_{position}"
            while name in taken:
                name += "_"
            labels[name] = node.name or name
            node.name = name
            taken.add(name)
        seen.add(node.name)
    return labels


class OnnxModel:
    """Every node has a name of its own, comes after those that it reads, and is outside any function."""

    def __init__(self, path: str, proto: onnx.ModelProto | None = None) -> None:
        self.path = path
        self.proto = proto or _parse(path)
        _enforce_limits(path, self.proto)
        if not _all_names_are_text(self.proto):
            raise UsageError(f"{path} is not an ONNX model: it is damaged, for a name in it is not text.")
        self._labels = _name_uniquely(self.proto.graph)
        #: The model with its functions, which a repair keeps if no fault lies in one.
        self.with_functions = self.proto
        self.inlined: dict[str, str] = {}
        if self.proto.functions:
            self.proto = onnx.ModelProto()
            self.proto.CopyFrom(self.with_functions)
            self.inlined = functions.inline(self.proto)
            _name_uniquely(self.proto.graph)
        for graph in reversed(list(walk.graphs(self.proto.graph))):
            walk.sort(graph)
        self.nodes = {node.name: node for node in walk.nodes(self.proto.graph.node)}
        self.opsets = {
            "" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in self.proto.opset_import
        }
        stored = weights.tensors(self.proto.graph)
        #: By value, the tensors that lie in other files.
        self.external = {name: weights.place_of(tensor, path) for name, tensor in stored if weights.is_external(tensor)}

    def label(self, name: str) -> str:
        """The name by which the user knows a node."""
        return self.inlined.get(name) or self._labels.get(name, name)

    @cached_property
    def typing(self) -> Typing:
        return Typing(self.proto.graph, self.opsets)

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return inputs_of(self.proto.graph, self.nodes.values())

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(value.name for value in self.proto.graph.output)

    @cached_property
    def has_16_bit_values(self) -> bool:
        return any(not set(HALVES).isdisjoint(types.outputs) for types in self.typing.of.values())

    @cached_property
    def files(self) -> tuple[str, ...]:
        return (self.path, *{place.path for place in self.external.values()})

    @cached_property
    def size(self) -> int:
        return sum(os.path.getsize(path) for path in self.files if os.path.isfile(path))

    @cached_property
    def dtype(self) -> str:
        """The precision that the model is in: that of most of its weights, or else of its inputs."""
        if any(node.op_type.startswith(_QUANTIZED) for node in self.nodes.values()):
            return "int8"
        amounts: Counter[str] = Counter()
        for graph in walk.graphs(self.proto.graph):
            for tensor in graph.initializer:
                amounts[name_of(tensor.data_type)] += prod(tensor.dims)
        for value in (*self.proto.graph.input, *self.proto.graph.output):
            amounts[spec_of(value).dtype] += 8  # more than the scales of a Resize
        return next((dtype for dtype, _ in amounts.most_common() if dtype in FLOATS), "float32")

    @cached_property
    def random_nodes(self) -> list[str]:
        """Those that may draw random numbers."""
        kinds = ("Random", "Multinomial", "Bernoulli")
        return [
            name
            for name, node in self.nodes.items()
            if node.op_type.startswith(kinds) or (node.op_type == "Dropout" and len(node.input) > 2)
        ]

    @cached_property
    def misshapen_nodes(self) -> set[str]:
        """Those whose operands cannot fit whatever the dynamic axes are, by ONNX's shape inference."""
        try:
            onnx.shape_inference.infer_shapes(self.proto, strict_mode=True)
        except (onnx.shape_inference.InferenceError, ValueError) as error:
            pattern = r"node name: (.*?)\): \[ShapeInferenceError\] (?!Inferred shape and existing)"
            return set(re.findall(pattern, str(error)))
        return set()
