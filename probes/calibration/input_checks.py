"""Check items against the inputs that an ONNX or OpenVINO model declares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from probes import dtypes
from probes.api.models import TensorSpec
from probes.calibration import LABEL_NAMES, CheckedItem, ItemFault
from probes.calibration.reading import is_tensor, to_array
from probes.wording import count, listed, suggestion

#: By rank: the orders of axes that turn one layout into another.
_LAYOUTS: dict[int, dict[tuple[int, ...], str]] = {
    3: {(0, 2, 1): "its last two axes are swapped"},
    4: {(0, 3, 1, 2): "NHWC where it takes NCHW", (0, 2, 3, 1): "NCHW where it takes NHWC"},
    5: {
        (0, 4, 1, 2, 3): "channels last where it takes them first",
        (0, 2, 3, 4, 1): "channels first where it takes them last",
    },
}


def _shape(shape: tuple[int, ...], spec: TensorSpec) -> ItemFault:
    given = f"'{spec.name}' has the shape {list(shape)}, and the model takes {spec.describe()}"
    if spec.fits((1, *shape)):
        return ItemFault("data-batch-axis", f"{given}.", spec.name, "x = x[None]")
    for axis, batched in (("", shape), ("[None]", (1, *shape))):
        for order, words in _LAYOUTS.get(len(batched), {}).items():
            if spec.fits(tuple(batched[position] for position in order)):
                lacks = ", and no batch axis" if axis else ""
                code = f"x = np.transpose(x{axis}, {order})"
                return ItemFault("data-layout", f"{given}: {words}{lacks}.", spec.name, code)
    return ItemFault("data-shape", f"{given}.", spec.name)


def _faults_of(value: Any, values: np.ndarray, spec: TensorSpec) -> Iterator[ItemFault]:
    dtype = dtypes.canonical(value.dtype if is_tensor(value) else values.dtype)
    # numpy has no bfloat16, and Python's own numbers have no width.
    free = spec.dtype == "bfloat16" or (to_array(value) is None and ("float" in dtype) <= ("float" in spec.dtype))
    if spec.dtype in (*dtypes.ALL, "int16") and dtype != spec.dtype and not free:
        detail = f"'{spec.name}' is {dtype}, and the model takes {spec.dtype}."
        yield ItemFault("data-dtype", detail, spec.name, f"x = np.asarray(x, dtype='{spec.dtype}')")
    if not spec.fits(values.shape):
        yield _shape(values.shape, spec)
    are_indices = values.size and values.dtype.kind in "iu"
    if spec.table_size and are_indices and not -spec.table_size <= values.min() <= values.max() < spec.table_size:
        detail = (
            f"'{spec.name}' runs from {values.min()} to {values.max()}, and its table has {spec.table_size:,} rows."
        )
        yield ItemFault("data-index", detail, spec.name)


def _array(value: Any) -> np.ndarray | None:
    if isinstance(value, (list, int, float)):
        try:
            values = np.array(value)
        except (ValueError, TypeError, RuntimeError):
            return None
        return None if values.dtype == object else values
    return to_array(value)


class InputChecker:
    """``aliases`` has the further keys by which OpenVINO knows an input."""

    def __init__(
        self, specs: Sequence[TensorSpec], rescaled: set[str], aliases: Mapping[Any, str] | None = None
    ) -> None:
        self.rescaled = rescaled
        self._by_name = {spec.name: spec for spec in specs}
        self._needed = [spec.name for spec in specs if not spec.optional]
        self._aliases = aliases or {}
        #: Every item so far was a dict of numpy arrays.
        self.all_plain = True

    @property
    def note(self) -> str:
        """Only OpenVINO has aliases, and it takes an item in any form."""
        return (
            "" if self._aliases or self.all_plain else "NNCF and ONNX Runtime take each item as a dict of numpy arrays."
        )

    def _by_keys(self, item: Mapping[Any, Any], faults: list[ItemFault]) -> dict[str, Any]:
        """A wrong name goes to an input that has none, so that its values are judged too."""
        named = {self._aliases.get(key, getattr(key, "any_name", key)): value for key, value in item.items()}
        unknown = [key for key in named if key not in self._by_name]
        labels = [key for key in unknown if LABEL_NAMES.search(str(key))]
        strays = [key for key in unknown if key not in labels]
        lacking = [name for name in self._needed if name not in named]
        takes = f"The model takes {listed(map(repr, self._needed))}." if self._needed else "The model takes no input."
        code = "" if lacking else f"return {{name: item[name] for name in {self._needed}}}"
        faults += [ItemFault("data-label", f"{key!r} is no input of the model.", str(key), code) for key in labels]
        for key in strays:
            hint = suggestion(str(key), lacking, takes)
            faults.append(ItemFault("data-input-name", f"{key!r} is no input of the model. {hint}", str(key), code))
        faults += [
            ItemFault("data-input-name", f"the input {name!r} is missing.", name) for name in lacking[len(strays) :]
        ]
        paired = {lacking[0]: named[strays[0]]} if len(lacking) == len(strays) == 1 else {}
        return {**{name: value for name, value in named.items() if name in self._by_name}, **paired}

    def _by_position(self, item: Any, faults: list[ItemFault]) -> dict[str, Any]:
        several = isinstance(item, tuple) or (
            isinstance(item, list) and any(to_array(part) is not None or isinstance(part, Mapping) for part in item)
        )
        parts, most = list(item) if several else [item], len(self._needed)
        keyed = bool(parts) and isinstance(parts[0], Mapping)
        if len(parts) > (kept := 1 if keyed else most):
            detail = f"it is a {type(item).__name__} of {len(parts)}, and the model takes {count(most, 'input')}."
            faults.append(
                ItemFault("data-label", detail, code="return item[0]" if kept == 1 else f"return item[:{kept}]")
            )
        if keyed:
            return self._by_keys(parts[0], faults)
        faults += [
            ItemFault("data-input-name", f"the input {name!r} is missing.", name) for name in self._needed[len(parts) :]
        ]
        return dict(zip(self._needed, parts))

    def _disagreeing(self, arrays: Mapping[str, np.ndarray]) -> Iterator[ItemFault]:
        """A named axis has one size in all the inputs, or is broadcast."""
        sizes: dict[str, tuple[str, int]] = {}
        for name, values in arrays.items():
            for dim, size in zip(self._by_name[name].dims or (), values.shape):
                if isinstance(dim, str) and dim.isidentifier() and dim != "None" and size != 1:
                    other, first = sizes.setdefault(dim, (name, size))
                    if other != name and first != size:
                        yield ItemFault("data-shape", f"'{dim}' is {size} in '{name}', and {first} in '{other}'.", name)

    def check(self, value: Any) -> CheckedItem:
        faults: list[ItemFault] = []
        given = self._by_keys(value, faults) if isinstance(value, Mapping) else self._by_position(value, faults)
        self.all_plain &= isinstance(value, Mapping) and not any(map(is_tensor, given.values()))
        arrays = {}
        for name, part in given.items():
            spec = self._by_name[name]
            if (values := _array(part)) is not None:
                arrays[name] = values
                faults += _faults_of(part, values, spec)
            elif part is None:
                faults.append(ItemFault("transform-returns-none", f"'{name}' is None.", name))
            elif spec.dtype in dtypes.ALL:
                detail = f"'{name}' is a {type(part).__name__}, and the model takes an array of {spec.describe()}."
                faults.append(ItemFault("data-type", detail, name, f"x = np.asarray(x, dtype='{spec.dtype}')"))
        return CheckedItem(arrays, faults or list(self._disagreeing(arrays)))
