"""Valid inputs for a model that came without any, and the same inputs at another size."""

import re
from collections.abc import Collection, Mapping, Sequence
from math import gcd, prod

import numpy as np

from matrix.errors import UsageError, suggestion
from probes.api.models import TensorSpec
from probes.onnx_graph.types import NUMPY

_LARGE_PICTURE = 1_500_000
MOST_BYTES = 4 << 30
Shapes = Mapping[str, Sequence[int]]
#: A model that leaves these open still takes only one size.
_FIXED_IN_PRACTICE = re.compile(r"channel|feature|mel|hidden|embed|head|dim$", re.IGNORECASE)
_CACHE = re.compile(r"past|cache|(^|_)kv|mems", re.IGNORECASE)


def parse_shapes(texts: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, list[int]]:
    shapes, by_name = {}, {spec.name: spec for spec in specs}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        if not name or not re.fullmatch(r"[1-9]\d*([x,×][1-9]\d*)*", sizes.lower()):
            raise UsageError(f"--shape '{text}' is not of the form NAME=1x3x224x224, with sizes above zero.")
        if name not in by_name:
            hint = suggestion(name, by_name, f"It has: {', '.join(by_name)}")
            raise UsageError(f"--shape: the model has no input '{name}'. {hint}")
        shapes[name] = [int(size) for size in re.findall(r"\d+", sizes)]
        if not by_name[name].fits(tuple(shapes[name])):
            raise UsageError(f"--shape '{text}' does not fit the model, whose '{name}' is {by_name[name].describe()}.")
    return shapes


def _channel_axis(spec: TensorSpec) -> int | None:
    dims = spec.dims or ()
    if len(dims) < 4 or _CACHE.search(spec.name):
        return None
    return len(dims) - 1 if dims[-1] in (1, 3) or "channel" in str(dims[-1]) else 1


def _usual_size(spec: TensorSpec, axis: int) -> int:
    dims, name = spec.dims or (), f"{(spec.dims or ())[axis]}".lower()
    latent = "latent" in spec.name or spec.name == "sample"
    if "batch" in name or (axis == 0 and not re.search("seq|len|time|token", name)):
        return 1
    if axis == _channel_axis(spec):
        return 4 if latent else 3
    if len(dims) >= 4 and not _CACHE.search(spec.name):
        return 16 if latent or len(dims) > 4 else 224
    return 16000 if name == "samples" or re.search("input_values|audio|wave", spec.name) else 16


def _shapes(specs: Sequence[TensorSpec], given: Shapes) -> dict[str, list[int]]:
    """Axes of one name get one size."""
    sizes: dict[int | str, int] = {}
    for spec in specs:
        sizes.update(zip(spec.dims or (), given.get(spec.name, ()), strict=False))

    def size_of(spec: TensorSpec, axis: int, dim: int | str) -> int:
        if isinstance(dim, int):
            return dim
        return sizes.setdefault(dim, _usual_size(spec, axis)) if dim else _usual_size(spec, axis)

    def usual_shape(spec: TensorSpec) -> list[int]:
        return [1, 16] if spec.dims is None else [size_of(spec, axis, dim) for axis, dim in enumerate(spec.dims)]

    shapes = {spec.name: list(given.get(spec.name) or usual_shape(spec)) for spec in specs}
    return {**with_cache_mask(shapes, specs), **{name: list(shape) for name, shape in given.items()}}


def with_cache_mask(shapes: Shapes, specs: Sequence[TensorSpec]) -> dict[str, list[int]]:
    """A decoder's mask has an axis of its own, which is as long as its cache and its new tokens together."""
    found = {name: list(shape) for name, shape in shapes.items()}
    given = [spec for spec in specs if spec.name in shapes and len(spec.dims or ()) > 1]
    masks = [spec for spec in given if "mask" in spec.name.lower() and "encoder" not in spec.name]
    caches = [spec for spec in given if _CACHE.search(spec.name) and "encoder" not in spec.name and spec not in masks]
    tokens = next(
        (spec for spec in given if spec not in masks and spec not in caches and "encoder" not in spec.name), None
    )
    lengths = [shapes[spec.name][axis] for spec in caches[:1] for axis in spec.dynamic_axes if axis]
    others = {dim for spec in given if spec not in masks for dim in spec.dims or () if dim != ""}
    for mask in masks if tokens and lengths else ():
        if tokens and isinstance(last := (mask.dims or ())[-1], str) and last not in others:
            found[mask.name][-1] = lengths[-1] + shapes[tokens.name][1]
    return found


def _values(spec: TensorSpec, shape: list[int], random: np.random.Generator) -> np.ndarray:
    name, dtype = spec.name.lower(), np.dtype(spec.dtype if spec.dtype in NUMPY else "float32")
    if spec.dtype == "string":
        return np.full(shape, "text")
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
    usual = 256 if dtype == np.uint8 else 100 if re.search("ids|token", name) else 0
    high = min(spec.table_size or usual, np.iinfo(dtype).max)
    return np.asarray(random.integers(0, high, shape)).astype(dtype) if high else np.ones(shape, dtype)


def too_large(shapes: Mapping[str, Sequence[int]], specs: Sequence[TensorSpec]) -> int:
    """The bytes that these inputs take, if that is over the limit."""
    widths = {spec.name: np.dtype(spec.dtype).itemsize if spec.dtype in NUMPY else 4 for spec in specs}
    size = sum(prod(shape) * widths[name] for name, shape in shapes.items())
    return size if size > MOST_BYTES else 0


def make(specs: Sequence[TensorSpec], given: Shapes, seed: int = 0) -> dict[str, np.ndarray]:
    needed = [spec for spec in specs if not spec.optional or spec.name in given]
    shapes = _shapes(needed, given)
    if size := too_large(shapes, needed):
        raise UsageError(
            f"made-up inputs would take {size / (1 << 30):,.1f} GB, and the limit is 4 GB. "
            "Give smaller ones with --shape or --inputs."
        )
    random = np.random.default_rng(seed)
    return {spec.name: _values(spec, shapes[spec.name], random) for spec in needed}


def may_vary(spec: TensorSpec, axis: int) -> bool:
    dim = (spec.dims or ())[axis]
    return isinstance(dim, str) and axis != _channel_axis(spec) and not _FIXED_IN_PRACTICE.search(dim)


def _other_size(spec: TensorSpec, axis: int, size: int) -> int:
    """A picture is doubled, which keeps what divides it. A sequence is halved, to stay within the model's positions."""
    if not may_vary(spec, axis):
        return size
    return size // 2 if size >= 8 and (len(spec.dims or ()) < 4 or _CACHE.search(spec.name)) else size * 2


def _other_shape(spec: TensorSpec, shape: Sequence[int], held: Collection[int | str]) -> list[int]:
    """Doubling a detector's picture would take many times as long as all else, so that is about halved."""
    dims, others = spec.dims or (), [_other_size(spec, axis, size) for axis, size in enumerate(shape)]
    if spec.name == "pixel_values" and prod(shape[1:]) > _LARGE_PICTURE:
        for axis in (axis for axis in (2, 3) if others[axis:] and others[axis] != shape[axis]):
            step = gcd(shape[axis], 128)
            others[axis] = -(-shape[axis] // (2 * step)) * step
    return [size if dims[axis] in held else others[axis] for axis, size in enumerate(shape)]


def pinned_dims(specs: Sequence[TensorSpec], pinned: Shapes) -> set[int | str]:
    """An axis keeps its size in every input that shares its name with a pinned one."""
    return {dim for spec in specs if spec.name in pinned for dim in spec.dims or () if dim != ""}


def tiled(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return values[np.ix_(*(np.arange(new) % max(old, 1) for new, old in zip(shape, values.shape, strict=True)))]


def resized(
    call: Mapping[str, np.ndarray], specs: Sequence[TensorSpec], pinned: Shapes
) -> dict[str, np.ndarray] | None:
    """The call with every dynamic axis at another size, by repeating or cutting it. None if there is no such axis."""
    held = pinned_dims(specs, pinned)
    free = [spec for spec in specs if spec.name in call and spec.dims and spec.name not in pinned]
    shapes = {spec.name: _other_shape(spec, call[spec.name].shape, held) for spec in free}
    shapes = with_cache_mask(shapes, specs)
    if all(tuple(shape) == call[name].shape for name, shape in shapes.items()) or too_large(shapes, specs):
        return None
    return {**call, **{name: tiled(call[name], shape) for name, shape in shapes.items()}}
