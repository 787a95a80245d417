"""The usual mistakes in an item for a torch module, each with the change that undoes it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map

from probes import dtypes
from probes.calibration import LABEL_NAMES


class Change(NamedTuple):
    kind: str
    what: str
    code: str
    apply: Callable[[Any], Any]


def _each(applies: Callable[[Any], bool], change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda call: tree_map(lambda leaf: change(leaf) if torch.is_tensor(leaf) and applies(leaf) else leaf, call)


def _to_tensors(call: Any) -> Any:
    def convert(leaf: Any) -> Any:
        numbers = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub"
        return torch.from_numpy(leaf.copy()) if numbers else leaf

    return tree_map(convert, call)


def _channels_last(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 2 and tensor.shape[-1] <= 4 and tensor.shape[-1] < tensor.shape[-2]


def _permutation(what: str, order: tuple[int, ...]) -> Change:
    apply = _each(lambda x: x.ndim == len(order), lambda x: x.permute(order))
    return Change("data-layout", what, f"x = x.permute{order}", apply)


def _cast(dtype: torch.dtype, applies: Callable[[Any], bool], code: str = "") -> Change:
    name = dtypes.canonical(dtype)
    return Change("data-dtype", name, code or f"x = x.to(torch.{name})", _each(applies, lambda x: x.to(dtype)))


_from_picture = _each(lambda x: x.ndim == 3 and _channels_last(x), lambda x: x.permute(2, 0, 1)[None])
_swapped = _each(lambda x: x.ndim == 3, lambda x: x.transpose(1, 2))
_flattened = _each(lambda x: x.ndim > 2 and 1 in x.shape[:2], lambda x: x.flatten(0, 1))
_SHAPES = [
    Change("data-batch-axis", "a batch axis", "x = x[None]", _each(lambda x: True, lambda x: x[None])),
    _permutation("NCHW for NHWC", (0, 3, 1, 2)),
    _permutation("NHWC for NCHW", (0, 2, 3, 1)),
    Change("data-layout", "NCHW for HWC, with a batch axis", "x = x.permute(2, 0, 1)[None]", _from_picture),
    Change("data-layout", "its last two axes swapped", "x = x.transpose(1, 2)", _swapped),
    Change("data-shape", "one axis less", "x = x.flatten(0, 1)", _flattened),
]


def _keywords(call: dict[Any, Any], parameters: list[inspect.Parameter]) -> Iterator[Change]:
    names = [one.name for one in parameters]
    unknown = [key for key in call if key not in names]
    labels = [key for key in unknown if LABEL_NAMES.search(str(key))]
    lacking = [one.name for one in parameters if one.default is one.empty and one.name not in call]
    renamed = dict(
        zip([key for key in unknown if key not in labels], lacking or [one for one in names[:1] if one not in call])
    )
    keys = {key: renamed.get(key, key) for key in call if key in names or key in renamed}
    if unknown and keys:
        code = "return {" + ", ".join(f"{new!r}: item[{old!r}]" for old, new in keys.items()) + "}"
        what = ", ".join(f"{key!r} as {renamed[key]!r}" if key in renamed else f"no {key!r}" for key in unknown)
        kind = "data-label" if unknown == labels else "data-input-name"
        yield Change(kind, what, code, lambda given: {new: given[old] for old, new in keys.items()})


def _arguments(call: tuple[Any, ...]) -> Iterator[Change]:
    listed = len(call) == 1 and isinstance(call[0], (list, tuple))
    parts = call[0] if listed else call
    if listed:
        code = "return item[0]" if len(parts) == 1 else "return tuple(item)"
        yield Change("data-type", "the list unpacked", code, lambda given: tuple(given[0]))
    for kept in range(min(len(parts) - 1, 3), 0, -1):
        code = "return item[0]" if kept == 1 else f"return tuple(item[:{kept}])"

        def apply(given: Any, kept: int = kept) -> Any:
            inputs = tuple((given[0] if listed else given)[:kept])
            return dict(inputs[0]) if kept == 1 and isinstance(inputs[0], Mapping) else inputs

        yield Change("data-label", "no label", code, apply)


def _stages(call: Any, parameters: list[inspect.Parameter], dtype: torch.dtype, device: Any) -> list[list[Change]]:
    """At most one change of each stage is made."""
    moved = _each(lambda x: device not in (None, x.device) and not x.is_meta, lambda x: x.to(device))
    return [
        list(_keywords(call, parameters) if isinstance(call, dict) else _arguments(call)),
        [Change("data-type", "tensors for numpy arrays", "x = torch.from_numpy(x)", _to_tensors)],
        [Change("data-device", f"its tensors on {device}", f"x = x.to('{device}')", moved)],
        [
            _cast(dtype, lambda x: x.is_floating_point() or x.dtype == torch.uint8),
            _cast(dtype, lambda x: x.dtype != torch.bool),
            _cast(torch.int64, lambda x: not x.is_meta and bool((x == x.long()).all()), "x = x.long()"),
        ],
        _SHAPES,
    ]


def candidates(call: Any, parameters: list[inspect.Parameter], dtype: torch.dtype, device: Any) -> list[list[Change]]:
    """For a call, which is a tuple or a dict, and a model with these parameters and weights. The shortest first."""
    choices = product(*([None, *stage] for stage in _stages(call, parameters, dtype, device)))
    return sorted(([change for change in choice if change] for choice in choices), key=len)
