"""An example does not say which axes may change. Running the model at other sizes does."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from probes.api.models import BATCH, TensorSpec
from probes.backends.torch.adapter import ModuleAdapter

_PICTURE = {(4, 2): "height", (4, 3): "width"}


def _results(adapter: ModuleAdapter, places: Sequence[tuple[int, int]]) -> list[torch.Tensor] | None:
    """With each place, an input's position and an axis, at twice its size. None if the model fails."""
    tensors = adapter.feedable_example()
    for position, axis in places:
        tensors[position] = torch.cat([tensors[position]] * 2, axis)
    try:
        with torch.no_grad():
            return list(adapter.module.named(*tensors).values())
    except Exception:
        return None


def with_dynamic(adapter: ModuleAdapter, every: bool) -> list[TensorSpec]:
    """The first axis is the batch if twice the rows give twice the results. ``every`` opens the others too.

    Axes that have one size at one position change together, as ids and their mask do.
    """
    groups: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for position, tensor in enumerate(adapter.example):
        for axis, size in enumerate(tensor.shape):
            groups.setdefault((axis, size), []).append((position, axis))
    once = _results(adapter, ())
    if once is None:
        return adapter.inputs
    names: dict[tuple[int, int], str] = {}
    for number, ((axis, size), places) in enumerate(groups.items()):
        twice = _results(adapter, places) if number == 0 and (0, 0) in places else None
        if twice and all(two.shape[:1] == (2 * len(one),) for one, two in zip(once, twice) if one.ndim):
            names.update(dict.fromkeys(places, BATCH))
        elif every and (size > 1 or axis < 2) and _results(adapter, places) is not None:
            rank = adapter.example[places[0][0]].ndim
            names.update(dict.fromkeys(places, _PICTURE.get((rank, axis), f"size_{number}")))
    return [
        spec._replace(dims=tuple(names.get((position, axis), dim) for axis, dim in enumerate(spec.dims or ())))
        for position, spec in enumerate(adapter.inputs)
    ]
