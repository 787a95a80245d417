"""Find where two forms of a model first differ, by the values that each computes on one call.

Converters rename, fuse and reorder, so tensors are paired by their shapes and values. A tensor with no
partner may only have been fused away. It is to blame if nothing that is computed from it has one either.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from probes.api.behaviour import Intermediate, Intermediates
from probes.api.faults import SourceLine
from probes.runtime import npz
from probes.runtime.fidelity import measure

_MOST_VALUES = 4096
#: These lose nothing, so what is wrong in their result was wrong before.
_MOVES = {"reshape", "view", "flatten", "transpose", "permute", "squeeze", "unsqueeze", "identity", "contiguous"}
_VIEWS = {*_MOVES, "getitem", "select", "narrow"}
_RANDOM_PREFIXES = ("random", "rand", "bernoulli", "multinomial")


@lru_cache(maxsize=256)
def _picks(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Along each axis, the same few positions for every tensor of this shape."""
    sizes, random = list(shape), np.random.default_rng(0)
    while np.prod(sizes) > _MOST_VALUES:
        sizes[int(np.argmax(sizes))] //= 2
    return np.ix_(*(np.sort(random.choice(whole, kept, replace=False)) for whole, kept in zip(shape, sizes)))


def _some_of(values: np.ndarray) -> np.ndarray:
    values = np.squeeze(values)
    return np.array(values[_picks(values.shape)] if values.size > _MOST_VALUES else values)


class Recording:
    """The tensors of one call, each with some of its values."""

    def __init__(self) -> None:
        self.tensors: list[Intermediate] = []
        self.values: list[np.ndarray] = []
        self.outputs: dict[str, int] = {}

    def add(
        self, place: str, op: str, values: np.ndarray, parents: Sequence[int], where: tuple[SourceLine, ...] = ()
    ) -> int:
        """Gives its position."""
        self.tensors.append(Intermediate(place, op, [size for size in values.shape if size != 1], parents, where))
        self.values.append(_some_of(values) if values.dtype.kind in "fiub" else np.zeros(0))
        return len(self.tensors) - 1

    def save(self, folder: str) -> Intermediates:
        path = os.path.join(folder, "intermediates.npz")
        npz.save(path, {str(position): values for position, values in enumerate(self.values)})
        return Intermediates(self.tensors, self.outputs, path)

    @classmethod
    def load(cls, saved: Intermediates) -> Recording:
        recording = cls()
        recording.tensors, recording.outputs = list(saved.tensors), dict(saved.outputs)
        recording.values = list(npz.load(saved.values).values())
        return recording


def _is_close(true: np.ndarray, other: np.ndarray, least_db: float) -> bool:
    found = measure([({}, {"": true[None]}, {"": other[None]})])
    return found.equal in (None, 1) and min(found.judged_db, found.weakest_part.snr_db) >= least_db


class _Partners:
    def __init__(self, other: Recording, least_db: float) -> None:
        self._least_db = least_db
        self._by_shape: dict[tuple[int, ...], list[np.ndarray]] = {}
        for tensor, values in zip(other.tensors, other.values):
            self._by_shape.setdefault(tuple(tensor.shape), []).append(values)

    def has_shape(self, tensor: Intermediate) -> bool:
        return tuple(tensor.shape) in self._by_shape

    def has(self, tensor: Intermediate, values: np.ndarray) -> bool:
        others = [one for one in self._by_shape.get(tuple(tensor.shape), ()) if one.shape == values.shape]
        if not others or values.dtype.kind != "f":
            return any(np.array_equal(values, one) for one in others)
        finite = np.isfinite(values)
        with np.errstate(all="ignore"):
            errors = [np.square(values[finite].astype(np.float64) - one[finite]).sum() for one in others]
        return _is_close(values, others[int(np.argmin(np.nan_to_num(errors, nan=np.inf)))], self._least_db)


def _varies(values: np.ndarray) -> bool:
    """Any two tensors of zeros, or of flags, may be equal by chance."""
    return values.dtype.kind == "f" and values.size > 0 and (values.size == 1 or values.min() != values.max())


def first_difference(original: Recording, other: Recording, output: str, least_db: float) -> Intermediate | None:
    """The original's first tensor from which the other never recovers on the way to that output."""
    if output not in original.outputs:
        return None
    tensors, partners, last = original.tensors, _Partners(other, least_db), original.outputs[output]
    if output in other.outputs and _is_close(original.values[last], other.values[other.outputs[output]], least_db):
        return None
    is_paired = [partners.has(*pair) for pair in zip(tensors[:last], original.values)]
    wrong = {last}
    for position in range(last, -1, -1):
        if position in wrong:
            wrong.update(parent for parent in tensors[position].parents if not is_paired[parent])
    # What feeds a tensor that is right cannot be the cause.
    cleared: set[int] = set()
    for position in range(last - 1, -1, -1):
        if position in cleared or (is_paired[position] and _varies(original.values[position])):
            cleared.update(tensors[position].parents)
    suspects = [one for one in sorted(wrong - cleared) if not tensors[one].op.lower().startswith(_RANDOM_PREFIXES)]
    # A view or a slice of which the other has no trace is only the way to the fault.
    on_the_way = {one for one in suspects if tensors[one].op.lower() in _VIEWS and not partners.has_shape(tensors[one])}
    suspects = [one for one in suspects if one not in on_the_way] or suspects
    first = next((one for one in suspects if _varies(original.values[one])), suspects[0] if suspects else None)
    while first is not None and tensors[first].op.lower() in _MOVES and tensors[first].parents:
        first = tensors[first].parents[0]
    return None if first is None else tensors[first]
