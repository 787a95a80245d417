"""Where a model's tensors lie, and whether that place may be read."""

import os
from collections.abc import Iterator
from pathlib import PurePath, PureWindowsPath
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, TensorProto

from doctor.models.graphs import walk
from matrix.errors import UsageError


class Place(NamedTuple):
    location: str
    #: With links resolved.
    path: str
    offset: int
    length: int | None

    def problem(self) -> str:
        """Why the tensor cannot be read from there, or nothing."""
        if not os.path.isfile(self.path):
            return f"{self.location} is not beside the model"
        size, needed = os.path.getsize(self.path), self.offset + (self.length or 0)
        return f"{self.location} is cut off, at {size:,} bytes" if size < needed or not size else ""


def tensors(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """Every stored tensor, with the name of the value that it gives."""
    for inner in walk.graphs(graph):
        yield from ((tensor.name, tensor) for tensor in inner.initializer)
        for sparse in inner.sparse_initializer:
            yield from ((sparse.values.name, part) for part in (sparse.values, sparse.indices))
        for node in inner.node:
            held = (attribute.t for attribute in node.attribute if attribute.type == AttributeProto.TENSOR)
            yield from ((node.output[0] if node.output else "", tensor) for tensor in held)


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _inside(path: str, folder: str) -> bool:
    return PurePath(folder) in PurePath(path).parents


def place_of(tensor: TensorProto, model_path: str) -> Place:
    """A link may lead into the model's folder, or into that of the model's own link: the hub cache's layout."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    folder = os.path.dirname(os.path.abspath(model_path))
    refusal = f"{model_path} keeps '{tensor.name}' in '{location}', which"
    climbs_out = not _inside(os.path.normpath(os.path.join(folder, location)), folder)
    if "\0" in location or PureWindowsPath(location).anchor or climbs_out:
        raise UsageError(f"{refusal} is outside the model's folder. Nothing is read from there.")
    path = os.path.realpath(os.path.join(folder, location))
    if not (_inside(path, os.path.realpath(folder)) or _inside(path, os.path.dirname(os.path.realpath(model_path)))):
        raise UsageError(f"{refusal} is a link that leads outside the model's folder. Copy the file in its place.")
    numbers = [fields.get("offset", "0"), fields.get("length", "0")]
    if not all(number.isdecimal() for number in numbers):
        raise UsageError(f"{refusal} has no valid offset or length.")
    return Place(location, path, int(numbers[0]), int(numbers[1]) or None)
