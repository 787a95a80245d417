"""Calls that are made from the typical one to break a conversion: other sizes, other magnitudes, other integers.

Each counts only if the original takes it. A large model gets a few, and a small one a case for each axis and input.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from doctor.models import synthetic
from doctor.models.edge_cases import Feeds
from doctor.models.model import Model
from probes.api.models import BATCH
from probes.api.trials import MOST_IN_A_SETTING, Corner

#: A call of more values than this is slow even in a small model.
_SMALL_CALL = 200_000
_MOST_VALUES, _A_LITTLE_MORE = 2_000_000, 1.5
_LONGEST, _LONGEST_NEAR_A_THRESHOLD = 1031, 4200
#: An axis of this length is sound, which is cut into frames before anything attends to it.
_SOUND = 4000
_MANY_TIMES = 8
_ROOM_FOR_WINDOWS = 32
_LOUD, _QUIET = 100.0, 1e-3
#: Not round, so that a changed threshold equals no score.
_STEP_UP, _SCALE_DOWN = 0.413, 0.617
#: An integer input with no more values than this is a count, a length or a mode.
_FEW_INTEGERS, _LARGEST_COUNT, _LARGEST_THRESHOLD = 4, 1000, 1_000_001


class Case(NamedTuple):
    call: Feeds
    #: What was done, in words that can begin a sentence.
    description: str
    resized: bool = False
    extreme: bool = False
    corner: Corner | None = None
    #: It only asks whether a result ignores the setting that was changed.
    seeks_frozen_setting: bool = False


def _prime_above(number: int) -> int:
    candidates = range(max(number + 1, 3), 2 * number + 4)
    return next(one for one in candidates if all(one % factor for factor in range(2, isqrt(one) + 1)))


def _is_mask(name: str, values: np.ndarray) -> bool:
    if values.dtype.kind not in "fiub" or values.size < 2:
        return False
    if values.dtype == bool or "mask" in name.lower() or not np.isfinite(values).all():
        return True
    return values.dtype.kind == "f" and set(np.unique(values)) == {0, 1}


class _Generator:
    def __init__(self, call: Feeds, model: Model, pinned: Mapping[str, Sequence[int]]) -> None:
        self._call, self._model, self._random = call, model, np.random.default_rng(0)
        self._values = sum(values.size for values in call.values())
        self._is_small = model.is_small and self._values <= _SMALL_CALL
        self._thresholds = model.behaviour.thresholds or ()
        nodes = model.graph.nodes.values() if model.graph else ()
        self._has_windows = any("Pool" in node.op_type or "Conv" in node.op_type for node in nodes)
        self._masks = [name for name, values in call.items() if _is_mask(name, values)]
        plain = {name: values for name, values in call.items() if name not in self._masks and values.size}
        self._floats = [name for name, values in plain.items() if values.dtype.kind == "f"]
        #: Beside other inputs, a few floats may set a size, a rate or a strength.
        self._settings = [name for name in self._floats if call[name].size <= MOST_IN_A_SETTING and len(call) > 1]
        if model.graph and model.graph.random_nodes:  # at a tiny rate, a few runs would not show that it is random
            self._floats = [name for name in self._floats if name not in self._settings]
        self._integers = [name for name, values in plain.items() if values.dtype.kind in "iub"]
        self._specs = {spec.name: spec for spec in model.inputs if spec.name in call}
        held = synthetic.pinned_dims(model.inputs, pinned)
        #: By name: each input and position that has this dynamic axis.
        self._axes: dict[str, list[tuple[str, int]]] = {}
        for spec in (spec for spec in self._specs.values() if spec.name not in pinned):
            for axis, dim in spec.dynamic_axes.items():
                if dim not in held:
                    unnamed = f"axis {axis} ({call[spec.name].shape[axis]})"
                    self._axes.setdefault(dim or unnamed, []).append((spec.name, axis))

    def _signal(self, name: str) -> np.ndarray:
        """An example that is all one value says nothing of the real ones, so noise takes its place."""
        values = self._call[name]
        if values.min() == values.max() and (values.size > 1 or not values.any()):
            return np.asarray(self._random.standard_normal(values.shape), values.dtype)
        return values

    def _size(self, axis: str) -> int:
        name, position = self._axes[axis][0]
        return self._call[name].shape[position]

    def _positions(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """The most tokens or pixels that one row of an input has."""
        inner = {name: [axis for axis in spec.dynamic_axes if axis] for name, spec in self._specs.items()}
        return max(prod(shapes[name][axis] for axis in axes) for name, axes in inner.items())

    def _is_affordable(self, shapes: Mapping[str, Sequence[int]], most_positions: int) -> bool:
        """Attention takes the square of the positions in memory."""
        if sum(map(prod, shapes.values())) > max(_MOST_VALUES, _A_LITTLE_MORE * self._values):
            return False
        usual = self._positions({name: values.shape for name, values in self._call.items()})
        is_sound = usual >= _SOUND and all(values.ndim < 4 for values in self._call.values())
        if is_sound or not self._model.behaviour.has_attention:
            return True
        return self._positions(shapes) <= max(most_positions, _A_LITTLE_MORE * usual)

    def _smallest(self, axis: str) -> int:
        """A runtime may take a window that is larger than its input, though the model's author never could."""
        return min(self._size(axis), _ROOM_FOR_WINDOWS) if self._has_windows and self._axes[axis][0][1] else 1

    def _varied(self, repeated: np.ndarray, usual: Sequence[int]) -> np.ndarray:
        """Equal rows would hide a mix-up among them, and with no drift a mean would hide that some are left out."""
        values = repeated * self._random.uniform(0.5, 1, repeated.shape)
        for axis in (axis for axis, size in enumerate(values.shape) if size > 2 * usual[axis] and values.size):
            values += np.linspace(0, repeated.std() / 2, values.shape[axis]).reshape(
                -1, *[1] * (values.ndim - axis - 1)
            )
        return values.astype(repeated.dtype)

    def _resized(self, sizes: Mapping[str, int], but: str = "", most_positions: int = _LONGEST) -> Iterator[Case]:
        sizes = {axis: size and max(size, self._smallest(axis)) for axis, size in sizes.items()}
        shapes = {name: list(values.shape) for name, values in self._call.items()}
        for axis, size in sizes.items():
            for name, position in self._axes[axis]:
                shapes[name][position] = shapes[name][position] if name == but else size
        shapes = synthetic.with_cache_mask(shapes, self._model.inputs)
        changed = {name: shape for name, shape in shapes.items() if tuple(shape) != self._call[name].shape}
        if (
            not changed
            or not self._is_affordable(shapes, most_positions)
            or not all(self._call[one].size for one in changed)
        ):
            return
        call = dict(self._call)
        for name, shape in changed.items():
            call[name] = synthetic.tiled(self._signal(name) if name in self._floats else call[name], shape)
            if name in self._floats:
                call[name] = self._varied(call[name], self._call[name].shape)
        described = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in list(changed.items())[:2])
        empty = next((Corner(name, "empty") for name in changed if not call[name].size), None)
        yield Case(call, f"at {described}", resized=True, corner=empty)

    def _large(self, axis: str) -> int:
        size = self._size(axis)
        many = _prime_above(max(size * _MANY_TIMES, 256 if self._is_small else 0))
        return many if size >= _SOUND else max(min(many, _LONGEST), size)

    def sizes(self) -> Iterator[Case]:
        free = [
            axis for axis, places in self._axes.items() if synthetic.may_vary(self._specs[places[0][0]], places[0][1])
        ]
        batches = {axis: 1 for axis in free if BATCH in axis.lower()}
        inner = [axis for axis in free if axis not in batches]
        yield from self._resized(dict.fromkeys(free, 1))
        yield from self._resized(
            {axis: _prime_above(self._size(axis) + 2 * number) for number, axis in enumerate(free)}
        )
        is_picture = any(values.ndim > 3 for values in self._call.values())
        if inner and (self._is_small or not is_picture):
            yield from self._resized({**batches, **{axis: self._large(axis) for axis in inner}})
        for axis, places in self._axes.items() if self._is_small else ():
            size = self._size(axis)
            for other in (1, 2, 3, size - 1, size + 1, _prime_above(2 * size), 4 * size):
                yield from self._resized({axis: max(other, 1)})
            yield from self._resized({**batches, axis: self._large(axis)})
            owners = [name for name, _ in places if name not in self._masks]
            if len(set(owners)) > 1 and self._model.has_guessed_axes:  # they may have had one size only by chance
                yield from self._resized({axis: size + 3}, but=owners[-1])
            yield from self._resized({axis: 0})
        whole = [int(number) for number in self._thresholds if number == int(number) and number > 1]
        for size in sorted({near for number in whole for near in (number - 1, number, number + 1, 2 * number + 1)}):
            groups = [inner, *([axis] for axis in self._axes)] if self._is_small else [inner] * (size - 1 in whole)
            for group in groups if size <= _LONGEST_NEAR_A_THRESHOLD else ():
                yield from self._resized(
                    {**batches, **dict.fromkeys(group, size)}, most_positions=_LONGEST_NEAR_A_THRESHOLD
                )

    def _with(
        self, description: str, changes: Mapping[str, np.ndarray], extreme: bool = False, corner: Corner | None = None
    ) -> Case:
        with np.errstate(over="ignore"):
            typed = {name: np.asarray(values).astype(self._call[name].dtype) for name, values in changes.items()}
        return Case({**self._call, **typed}, description, extreme=extreme, corner=corner)

    def _magnitudes(self, names: Sequence[str]) -> Iterator[Case]:
        signals, which = {name: self._signal(name) for name in names}, " and ".join(names[:2])
        scales = {f"{_LOUD:g} times as large": _LOUD, f"{1 / _QUIET:g} times as small": _QUIET, "all zero": 0.0}
        if self._is_small:
            scales.update({"5 times as large": 5.0, "20 times as small": 0.05, "negated": -1.0})
        for words, scale in scales.items():
            yield self._with(f"with {which} {words}", {name: one * scale for name, one in signals.items()}, True)
        for words, sign in {"positive": 1, "negative": -1}.items() if self._is_small else ():
            yield self._with(
                f"with {which} all {words}", {name: sign * abs(one) for name, one in signals.items()}, True
            )
        units = {name: one / np.abs(one).max() for name, one in signals.items()}
        for number in self._thresholds:
            for peak in (number / 2, 1.5 * number, 10 * number) if self._is_small else (1.5 * number,):
                yield self._with(f"with {which} up to {abs(peak):g}", {n: one * peak for n, one in units.items()}, True)
            for mean in (1.5 * number, -1.5 * number) if self._is_small else ():
                shifted = {name: mean * (1 + one / 4) for name, one in units.items()}
                yield self._with(f"with {which} around {mean:g}", shifted, True)

    def floats(self) -> Iterator[Case]:
        if not self._floats:
            return
        fresh = {name: self._signal(name) for name in self._floats}
        shuffled = {name: self._random.permutation(one.ravel()).reshape(one.shape) for name, one in fresh.items()}
        if self._is_small:
            yield self._with("with other values", shuffled, extreme=True)
            for number in (0, *self._thresholds):
                mixed = {
                    name: np.where(self._random.random(one.shape) < 0.4, number, one) for name, one in shuffled.items()
                }
                yield self._with(f"with {number:g} among the values", mixed, extreme=True)
        yield from self._magnitudes(self._floats)
        if signals := [name for name in self._floats if name not in self._settings]:
            yield from self._magnitudes(signals)  # the original may refuse all of the above, for its settings
        for name in self._floats[:4] if self._is_small and len(self._floats) > 1 else ():
            yield from self._magnitudes([name])

    def settings(self) -> Iterator[Case]:
        """One value at a time, and to one that is seldom whole, since most others are not valid."""
        for name in self._settings:
            values = self._call[name]
            for position in range(values.size) if self._is_small else [values.size - 1]:
                usual = float(values.flat[position])
                for value in [1.25 * usual] if usual else [0.25, 2.5]:
                    other = values.copy()
                    other.flat[position] = value
                    shown = ", ".join(f"{one:g}" for one in other.flat)
                    yield self._with(f"with {name} = {shown}", {name: other}, extreme=True)

    def scalars(self) -> Iterator[Case]:
        """A fraction stays one, and moves far: it may be a threshold or a probability."""
        if self._model.is_random:  # it may give its typical outputs again by chance
            return
        for name in (name for name in self._settings if self._call[name].size == 1):
            usual = self._call[name].item()
            value = usual + _STEP_UP if 0 <= usual < _STEP_UP else usual * _SCALE_DOWN
            case = self._with(f"with {name} = {value:g}", {name: np.full_like(self._call[name], value)}, extreme=True)
            yield case._replace(seeks_frozen_setting=True)

    def _counts(self, name: str, values: np.ndarray) -> Iterator[Case]:
        if values.dtype == bool:
            yield self._with(f"with {name} negated", {name: ~values})
            return
        wide = values.astype(np.int64)
        others = [wide - 1, wide + 1, wide // 2, 2 * wide + 1, wide * 0, wide * 0 + 1, wide * 0 + 2]
        whole = [int(number) for number in self._thresholds if number == int(number) and number < _LARGEST_THRESHOLD]
        near = [wide * 0 + other for number in whole for other in (number, number + 1, 3 * number + 1)]
        usual = [other for other in others if other.max() <= max(_LARGEST_COUNT, wide.max() + 1)]
        for other in [*usual, *near] if self._is_small else [*usual[:2], *near[2::3]]:
            if other.min() >= min(wide.min(), 0):
                yield self._with(f"with {name} = {other.tolist()}", {name: other})

    def _indices(self, name: str, values: np.ndarray) -> Iterator[Case]:
        repeated = self._random.choice(values.ravel(), values.size)
        repeated[1] = repeated[0]
        yield self._with(f"with repeats in {name}", {name: repeated.reshape(values.shape)})
        if self._is_small:
            low, high = min(int(values.min()), 0), self._specs[name].table_size or max(int(values.max()), 1) + 1
            yield self._with(f"with other {name}", {name: self._random.integers(low, high, values.shape)})
            yield self._with(f"with {name} sorted", {name: np.sort(repeated).reshape(values.shape)})
            for number in {0, *(int(number) for number in self._thresholds if number == int(number))}:
                ending = values.copy()
                ending[..., -max(values.shape[-1] // 4, 1) :] = np.array(number).astype(values.dtype)
                yield self._with(f"with {name} ending in {number}", {name: ending})

    def integers(self) -> Iterator[Case]:
        for name in self._integers:
            values = self._call[name]
            if values.size <= _FEW_INTEGERS:
                yield from self._counts(name, values)
            if values.size > 1:
                yield from self._indices(name, values)
            if self._is_small and values.dtype.kind == "i" and self._model.has_guessed_axes:
                yield self._with(f"with {name} negative", {name: -abs(values) - 1}, corner=Corner(name, "negative"))
            if values.dtype.kind in "iu" and values.itemsize == 1:  # sums of bytes wrap round, and not in every runtime
                whole = self._random.integers(0, np.iinfo(values.dtype).max, values.shape, endpoint=True)
                yield self._with(f"with {name} over its whole range", {name: whole}, extreme=True)

    def masks(self) -> Iterator[Case]:
        """The first position is taken to be a real one, whichever value marks that."""
        for name in self._masks:
            values = self._call[name]
            real = 1 if name == "attention_mask" and values.dtype.kind in "iu" else values.flat[0]
            others = values[values != real]
            is_additive = values.dtype.kind == "f" and real == 0
            padded = np.full_like(values, real)
            yield self._with(f"with no padding in {name}", {name: padded.copy()})
            padding = others[0] if others.size else -1e4 if is_additive else not real
            padded.reshape(-1, values.shape[-1])[-1:, max(2 * values.shape[-1] // 3, 1) :] = padding
            yield self._with(f"with padding in {name}", {name: padded.copy()})
            if (
                self._is_small and name != "attention_mask" and np.isfinite(real)
            ):  # a tokenizer gives no text without a token
                padded.reshape(-1, values.shape[-1])[-1] = padding
                yield self._with(
                    f"with a row of {name} that is all padding",
                    {name: padded},
                    corner=Corner(name, "all-padding", float(real)),
                )


def cases(call: Feeds, model: Model, pinned: Mapping[str, Sequence[int]]) -> Iterator[Case]:
    """No two have the same description."""
    generator, seen = _Generator(call, model, pinned), set()
    for make in (
        generator.sizes,
        generator.floats,
        generator.settings,
        generator.scalars,
        generator.integers,
        generator.masks,
    ):
        for case in make():
            is_typical = all(np.array_equal(values, call[name]) for name, values in case.call.items())
            key = case.description, *(values.shape for values in case.call.values())
            if key not in seen and not is_typical:
                seen.add(key)
                yield case
