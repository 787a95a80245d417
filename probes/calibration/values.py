"""What the values of calibration data say: NaN, nothing that varies, or a scale that looks wrong."""

from __future__ import annotations

import re
import zlib
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from probes.api.models import TensorSpec
from probes.calibration.items import DataFault, ItemFaults

#: Inputs that steer a model. They may well be constant, and have a scale of their own.
_STEERING = re.compile(
    r"mask|bias|type_id|segment|position|time|step|sigma|past|cache|state$|guidance|scale|length|size|shape|label|box"
    r"|point|coord|^(t|h0?|c0?|hx|cx|hidden|sr)$",
    re.IGNORECASE,
)
_BYTE = 255.001
#: Standard scores stay below this, and even a dark picture in bytes goes above it.
_SMALL = 20.0
#: A byte that was normalized as if it lay between 0 and 1, with ImageNet's deviation or a wider one.
_NORMALIZED_BYTE = 1300.0


def _is_additive_mask(name: str, values: np.ndarray) -> bool:
    """Minus infinity is what such a mask is made of."""
    kept = values[~np.isneginf(values)]
    named = "mask" in name.lower() or "bias" in name.lower()
    return bool(np.isfinite(kept).all() if named else values.ndim > 1 and kept.size and not kept.any())


def _signals(call: Mapping[str, np.ndarray]) -> list[str]:
    """The inputs that carry the sample. Beside the first, ones throughout or one integer are a mask by any name."""
    plain = [name for name, values in call.items() if values.dtype.kind != "b"]
    first, *others = [name for name in plain if len(call) == 1 or not _STEERING.search(name)] or [""]
    flags = [name for name in others if call[name].dtype.kind == "i" or (call[name] == 1).all()]
    return [name for name in (first, *others) if name in call and name not in flags]


def _not_finite(name: str, values: np.ndarray) -> str:
    amounts = {"NaN": np.count_nonzero(np.isnan(values)), "inf": np.count_nonzero(np.isinf(values))}
    which = " and ".join(word for word, amount in amounts.items() if amount)
    return f"'{name}' holds {which} {'throughout' if sum(amounts.values()) == values.size else 'among its values'}."


def _odd_scale(values: np.ndarray, low: float, high: float) -> tuple[str, str]:
    """What the values look like, and the code that brings them to the usual scale."""
    first, last = values.shape[-3:-2] == (3,), values.shape[-1:] == (3,)
    picture = values.ndim >= 3 and (first or last) and min(values.shape[-3:]) > 1
    grey = values.ndim == 4 and 1 in values.shape[1::2] and _SMALL < high <= _BYTE and not (values % 1).any()
    # Only a picture is known by its shape. Anything else must come near the top of a byte.
    least = _SMALL if picture or grey else 200.0
    if low >= 0 and least < high <= _BYTE and values.ndim > 1 and values.size >= 16:
        return "That looks like 0 to 255, and most models take 0 to 1.", "x = x / 255"
    if picture and low > -3 and _BYTE < high < _NORMALIZED_BYTE:
        return "That looks like 0 to 255, normalized as if it were 0 to 1.", "x = x / 255  # before it is normalized"
    if picture and low >= 0 and high <= 1.001 / 255:
        return "That looks like a picture that was divided by 255 twice.", "x = x * 255"
    return "", ""


class DataFaults(NamedTuple):
    by_kind: list[DataFault]
    #: The number of items, if they are all the same and no other fault explains that.
    identical_items: int = 0


class Values:
    """``expected`` is the range that the model takes, if the user named one."""

    def __init__(
        self, specs: Sequence[TensorSpec], faults: ItemFaults, expected: tuple[float, float] | None = None
    ) -> None:
        self._dtypes = {spec.name: spec.dtype for spec in specs}
        self._faults = faults
        self._expected = expected
        self._flat: dict[str, list[tuple[int, float]]] = {}
        self._ranks: dict[str, dict[int, array[int]]] = {}
        self._checksums: set[int] = set()
        self._count = 0
        #: The inputs that the model itself brings to a small scale.
        self.rescaled: set[str] = set()

    def _scale(self, index: int, name: str, values: np.ndarray, low: float, high: float) -> None:
        if self._expected:
            bottom, top = self._expected
            fits = bottom - (top - bottom) / 100 <= low and high <= top + (top - bottom) / 100
            fills = high - low > (top - bottom) / 100
            looks, command = "" if fits and fills else f"The model takes {bottom:g} to {top:g}.", ""
        else:
            looks, command = ("", "") if name in self.rescaled else _odd_scale(values, low, high)
        if looks:
            self._faults.add(index, "data-scale", f"'{name}' runs from {low:.3g} to {high:.4g}. {looks}", name, command)

    def _look_at(self, index: int, name: str, values: np.ndarray, steers: bool) -> None:
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            if not _is_additive_mask(name, values):
                self._faults.add(index, "data-not-finite", _not_finite(name, values), name)
        elif steers:
            return
        elif low == high:
            if values.ndim and values.size > (len(values) if values.ndim > 1 else 15):  # not one number a row
                self._flat.setdefault(name, []).append((index, low))
        elif "float" in (self._dtypes.get(name) or ("float" if values.dtype == np.uint8 else values.dtype.name)):
            self._scale(index, name, values, low, high)

    def add(self, index: int, call: Mapping[str, np.ndarray]) -> None:
        numeric = {name: values for name, values in call.items() if values.size and values.dtype.kind in "fiub"}
        if call and not any(values.size for values in call.values()) and not self._faults.has(index):
            name, values = next(iter(call.items()))
            self._faults.add(index, "data-empty", f"'{name}' has the shape {list(values.shape)}.", name)
        for name, values in call.items():
            if values.dtype.kind == "c" and not np.isfinite(values).all():
                self._faults.add(index, "data-not-finite", _not_finite(name, values), name)
        signals = _signals(numeric)
        for name, values in numeric.items():
            self._look_at(index, name, values, name not in signals)
        for name in signals:
            self._ranks.setdefault(name, {}).setdefault(numeric[name].ndim, array("q")).append(index)
        self._count += bool(numeric)
        if numeric and len(self._checksums) < 2:
            checksum = 0
            for values in numeric.values():
                checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
            self._checksums.add(checksum)

    def note_odd_ranks(self) -> None:
        """For a model that declares no shapes: the items that have other axes than most."""
        for name, ranks in self._ranks.items():
            usual = max(ranks, key=lambda rank: (len(ranks[rank]), rank))
            for rank in ranks.keys() - {usual}:
                for index in ranks[rank]:
                    if not self._faults.has(index):
                        detail = f"'{name}' has rank {rank}, and in most items it has rank {usual}."
                        self._faults.add(index, "data-shape", detail, name)

    def faults(self) -> DataFaults:
        """All those of ``faults``, once the last item is in. A few blank items among real ones are no fault."""
        for name, flat in self._flat.items():
            for index, value in flat if 2 * len(flat) > self._count else ():
                self._faults.add(index, "data-constant", f"every value of '{name}' is {value:g}.", name)
        found = self._faults.by_kind()
        explained = any(fault.kind in ("data-constant", "data-not-finite") for fault in found)
        are_identical = self._count > 1 and len(self._checksums) == 1 and not explained
        return DataFaults(found, self._count if are_identical else 0)
