"""Valid inputs for a model that came without any, and the same inputs at another size."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from matrix.errors import UsageError, suggestion
from probes.models.signature import Port
from probes.onnx_graph.types import NUMPY

MOST_BYTES = 4 << 30
Shapes = Mapping[str, Sequence[int]]
#: A model that leaves these open still takes only one size.
_FIXED_IN_PRACTICE = re.compile(r"channel|feature|mel|hidden|embed|head|dim$", re.IGNORECASE)


def parse_shapes(texts: Sequence[str], ports: Sequence[Port]) -> dict[str, list[int]]:
    shapes, by_name = {}, {port.name: port for port in ports}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        if not name or not re.fullmatch(r"[1-9]\d*([x,×][1-9]\d*)*", sizes.lower()):
            raise UsageError(f"--shape '{text}' is not of the form NAME=1x3x224x224, with sizes above zero.")
        if name not in by_name:
            raise UsageError(
                f"--shape: the model has no input '{name}'. "
                f"{suggestion(name, by_name, 'It has: ' + ', '.join(by_name))}"
            )
        shapes[name] = [int(size) for size in re.findall(r"\d+", sizes)]
        if not fits(shapes[name], by_name[name]):
            raise UsageError(f"--shape '{text}' does not fit the model, whose '{name}' is {by_name[name].describe()}.")
    return shapes


def fits(shape: Sequence[int], port: Port) -> bool:
    if port.dims is None:
        return True
    return len(shape) == len(port.dims) and all(
        isinstance(dim, str) or dim == size for dim, size in zip(port.dims, shape, strict=True)
    )


def _channel_axis(port: Port) -> int | None:
    dims = port.dims or ()
    if len(dims) < 4 or "past" in port.name:
        return None
    return len(dims) - 1 if dims[-1] in (1, 3) or "channel" in str(dims[-1]) else 1


def _usual_size(port: Port, axis: int) -> int:
    dims, name = port.dims or (), f"{(port.dims or ())[axis]}".lower()
    latent = "latent" in port.name or port.name == "sample"
    if "batch" in name or (axis == 0 and not re.search("seq|len|time|token", name)):
        return 1
    if axis == _channel_axis(port):
        return 4 if latent else 3
    if len(dims) >= 4 and "past" not in port.name:
        return 16 if latent or len(dims) > 4 else 224
    return 16000 if name == "samples" or re.search("input_values|audio|wave", port.name) else 16


def _shapes(ports: Sequence[Port], given: Shapes) -> dict[str, list[int]]:
    """Axes of one name get one size."""
    sizes = {
        dim: size
        for port in ports
        for dim, size in zip(port.dims or (), given.get(port.name, ()), strict=False)
        if dim and isinstance(dim, str)
    }

    def size_of(port: Port, axis: int, dim: int | str) -> int:
        if isinstance(dim, int):
            return dim
        return sizes.setdefault(dim, _usual_size(port, axis)) if dim else _usual_size(port, axis)

    return {
        port.name: list(
            given.get(port.name)
            or ([1, 16] if port.dims is None else [size_of(port, *item) for item in enumerate(port.dims)])
        )
        for port in ports
    }


def _values(port: Port, shape: list[int], random: np.random.Generator) -> np.ndarray:
    name, dtype = port.name.lower(), np.dtype(port.dtype if port.dtype in NUMPY else "float32")
    if re.search("mask|keep", name) and shape:
        mask = np.ones(shape, dtype)
        mask[..., shape[-1] - shape[-1] // 4 :] = 0  # some padding, so that the masking is tried too
        return mask
    if re.search("type_ids|segment", name):
        return np.zeros(shape, dtype)
    if "position" in name and shape and dtype.kind in "iu":
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype)
    if re.search("timestep", name):
        return np.full(shape, 500, dtype)
    if dtype.kind in "fc":
        return np.asarray(random.standard_normal(shape, dtype=np.float32)).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5 if prod(shape) > 1 else np.ones(shape, bool))
    # With no table known, an integer may be a count, a divisor or an index: 1 is valid as most of them.
    high = min(
        port.below or (256 if dtype == np.uint8 else 100 if re.search("ids|token", name) else 0), np.iinfo(dtype).max
    )
    return np.asarray(random.integers(0, high, shape)).astype(dtype) if high else np.ones(shape, dtype)


def too_large(shapes: Mapping[str, Sequence[int]], ports: Sequence[Port]) -> int:
    """The bytes that these inputs take, if that is over the limit."""
    size = sum(
        prod(shapes[port.name]) * (np.dtype(port.dtype).itemsize if port.dtype in NUMPY else 4)
        for port in ports
        if port.name in shapes
    )
    return size if size > MOST_BYTES else 0


def make(ports: Sequence[Port], given: Shapes, seed: int = 0) -> dict[str, np.ndarray]:
    needed = [port for port in ports if not port.optional or port.name in given]
    shapes = _shapes(needed, given)
    if size := too_large(shapes, needed):
        raise UsageError(
            f"made-up inputs would take {size / (1 << 30):,.1f} GB, and the limit is 4 GB. "
            "Give smaller ones with --shape or --inputs."
        )
    random = np.random.default_rng(seed)
    return {
        port.name: np.full(shapes[port.name], "text")
        if port.dtype == "string"
        else _values(port, shapes[port.name], random)
        for port in needed
    }


def _other_size(port: Port, axis: int, size: int) -> int:
    """A picture is doubled, which keeps what divides it. A sequence is halved, to stay within the model's positions."""
    dim = (port.dims or ())[axis]
    if not isinstance(dim, str) or axis == _channel_axis(port) or _FIXED_IN_PRACTICE.search(dim):
        return size
    return size // 2 if size >= 8 and (len(port.dims or ()) < 4 or "past" in port.name) else size * 2


def resized(call: Mapping[str, np.ndarray], ports: Sequence[Port], pinned: Shapes) -> dict[str, np.ndarray] | None:
    """The call with every dynamic axis at another size, by repeating or cutting it. None if there is no such axis."""
    held = {dim for port in ports if port.name in pinned for dim in port.dims or () if dim != ""}
    free = [port for port in ports if port.name in call and port.dims and port.name not in pinned]
    shapes = {
        port.name: [
            size if (port.dims or ())[axis] in held else _other_size(port, axis, size)
            for axis, size in enumerate(call[port.name].shape)
        ]
        for port in free
    }
    if all(tuple(shape) == call[name].shape for name, shape in shapes.items()) or too_large(shapes, ports):
        return None
    picks = {
        name: [np.arange(new) % max(old, 1) for new, old in zip(shape, call[name].shape, strict=True)]
        for name, shape in shapes.items()
    }
    return {**call, **{name: call[name][np.ix_(*axes)] for name, axes in picks.items()}}
