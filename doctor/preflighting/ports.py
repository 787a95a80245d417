"""Judge items against the inputs that an ONNX or OpenVINO model declares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from doctor.models.made_up import fits
from doctor.wording import count, listed
from matrix.errors import suggestion
from probes import dtypes
from probes.calibration import LABEL_NAMES, Fitted, Misfit
from probes.calibration.reading import is_tensor, to_array
from probes.models.signature import Port

#: By rank: the orders of axes that turn one layout into another.
_LAYOUTS: dict[int, dict[tuple[int, ...], str]] = {
    3: {(0, 2, 1): "its last two axes are swapped"},
    4: {(0, 3, 1, 2): "NHWC where it takes NCHW", (0, 2, 3, 1): "NCHW where it takes NHWC"},
    5: {
        (0, 4, 1, 2, 3): "channels last where it takes them first",
        (0, 2, 3, 4, 1): "channels first where it takes them last",
    },
}


def _shape(shape: tuple[int, ...], port: Port) -> Misfit:
    given = f"'{port.name}' has the shape {list(shape)}, and the model takes {port.describe()}"
    if fits((1, *shape), port):
        return Misfit("data-batch-axis", f"{given}.", port.name, "x = x[None]")
    for axis, batched in (("", shape), ("[None]", (1, *shape))):
        for order, words in _LAYOUTS.get(len(batched), {}).items():
            if fits([batched[position] for position in order], port):
                lacks = ", and no batch axis" * bool(axis)
                return Misfit(
                    "data-layout", f"{given}: {words}{lacks}.", port.name, f"x = np.transpose(x{axis}, {order})"
                )
    return Misfit("data-shape", f"{given}.", port.name)


def _misfits(value: Any, values: np.ndarray, port: Port) -> Iterator[Misfit]:
    dtype = dtypes.canonical(value.dtype if is_tensor(value) else values.dtype)
    # numpy has no bfloat16, and Python's own numbers have no width.
    free = port.dtype == "bfloat16" or (to_array(value) is None and ("float" in dtype) <= ("float" in port.dtype))
    if port.dtype in (*dtypes.ALL, "int16") and dtype != port.dtype and not free:
        detail = f"'{port.name}' is {dtype}, and the model takes {port.dtype}."
        yield Misfit("data-dtype", detail, port.name, f"x = np.asarray(x, dtype='{port.dtype}')")
    if not fits(values.shape, port):
        yield _shape(values.shape, port)
    if (
        port.below
        and values.size
        and values.dtype.kind in "iu"
        and not -port.below <= values.min() <= values.max() < port.below
    ):
        detail = f"'{port.name}' runs from {values.min()} to {values.max()}, and its table has {port.below:,} rows."
        yield Misfit("data-index", detail, port.name)


def _array(value: Any) -> np.ndarray | None:
    if isinstance(value, list | int | float):
        try:
            values = np.array(value)
        except (ValueError, TypeError, RuntimeError):
            return None
        return None if values.dtype == object else values
    return to_array(value)


class PortJudge:
    """``aliases`` has the further keys by which OpenVINO knows an input."""

    def __init__(self, ports: Sequence[Port], rescaled: set[str], aliases: Mapping[Any, str] | None = None) -> None:
        self.ports = ports
        self.rescaled = rescaled
        self._by_name = {port.name: port for port in ports}
        self._needed = [port.name for port in ports if not port.optional]
        self._aliases = aliases or {}
        #: Every item so far was a dict of numpy arrays.
        self.all_plain = True

    @property
    def note(self) -> str:
        """Only OpenVINO has aliases, and it takes an item in any form."""
        return "NNCF and ONNX Runtime take each item as a dict of numpy arrays." * (
            not self._aliases and not self.all_plain
        )

    def _by_keys(self, item: Mapping[Any, Any], misfits: list[Misfit]) -> dict[str, Any]:
        """A wrong name goes to an input that has none, so that its values are judged too."""
        named = {self._aliases.get(key, getattr(key, "any_name", key)): value for key, value in item.items()}
        unknown = [key for key in named if key not in self._by_name]
        labels = [key for key in unknown if LABEL_NAMES.search(str(key))]
        strays = [key for key in unknown if key not in labels]
        lacking = [name for name in self._needed if name not in named]
        takes = f"The model takes {listed(map(repr, self._needed))}." if self._needed else "The model takes no input."
        code = f"return {{name: item[name] for name in {self._needed}}}" * (not lacking)
        misfits += [Misfit("data-label", f"{key!r} is no input of the model.", str(key), code) for key in labels]
        for key in strays:
            hint = suggestion(str(key), lacking, takes)
            misfits.append(Misfit("data-input-name", f"{key!r} is no input of the model. {hint}", str(key), code))
        misfits += [
            Misfit("data-input-name", f"the input {name!r} is missing.", name) for name in lacking[len(strays) :]
        ]
        paired = {lacking[0]: named[strays[0]]} if len(lacking) == len(strays) == 1 else {}
        return {**{name: value for name, value in named.items() if name in self._by_name}, **paired}

    def _by_position(self, item: Any, misfits: list[Misfit]) -> dict[str, Any]:
        several = isinstance(item, tuple) or (
            isinstance(item, list) and any(to_array(part) is not None or isinstance(part, Mapping) for part in item)
        )
        parts, most = list(item) if several else [item], len(self._needed)
        keyed = bool(parts) and isinstance(parts[0], Mapping)
        if len(parts) > (kept := 1 if keyed else most):
            detail = f"it is a {type(item).__name__} of {len(parts)}, and the model takes {count(most, 'input')}."
            misfits.append(
                Misfit("data-label", detail, code="return item[0]" if kept == 1 else f"return item[:{kept}]")
            )
        if keyed:
            return self._by_keys(parts[0], misfits)
        misfits += [
            Misfit("data-input-name", f"the input {name!r} is missing.", name) for name in self._needed[len(parts) :]
        ]
        return dict(zip(self._needed, parts, strict=False))

    def _disagreeing(self, arrays: Mapping[str, np.ndarray]) -> Iterator[Misfit]:
        """A named axis has one size in all the inputs, or is broadcast."""
        sizes: dict[str, tuple[str, int]] = {}
        for name, values in arrays.items():
            for dim, size in zip(self._by_name[name].dims or (), values.shape, strict=False):
                if isinstance(dim, str) and dim.isidentifier() and dim != "None" and size != 1:
                    other, first = sizes.setdefault(dim, (name, size))
                    if other != name and first != size:
                        yield Misfit("data-shape", f"'{dim}' is {size} in '{name}', and {first} in '{other}'.", name)

    def judge(self, value: Any) -> Fitted:
        misfits: list[Misfit] = []
        given = self._by_keys(value, misfits) if isinstance(value, Mapping) else self._by_position(value, misfits)
        self.all_plain &= isinstance(value, Mapping) and not any(map(is_tensor, given.values()))
        arrays = {}
        for name, part in given.items():
            port = self._by_name[name]
            if (values := _array(part)) is not None:
                arrays[name] = values
                misfits += _misfits(part, values, port)
            elif part is None:
                misfits.append(Misfit("transform-returns-none", f"'{name}' is None.", name))
            elif port.dtype in dtypes.ALL:
                detail = f"'{name}' is a {type(part).__name__}, and the model takes an array of {port.describe()}."
                misfits.append(Misfit("data-type", detail, name, f"x = np.asarray(x, dtype='{port.dtype}')"))
        return Fitted(arrays, misfits or list(self._disagreeing(arrays)))
