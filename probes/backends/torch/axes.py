"""An example does not say which axes may change. Running the model at other sizes does."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from probes.backends.torch.subject import Subject

_PICTURE = {(4, 2): "height", (4, 3): "width"}


def _results(subject: Subject, places: Sequence[tuple[int, int]]) -> list[torch.Tensor] | None:
    """With each place, an input's position and an axis, at twice its size. None if the model fails."""
    tensors = [tensor.detach().cpu().clone() for tensor in subject.example]
    tensors = [tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors]
    for position, axis in places:
        tensors[position] = torch.cat([tensors[position]] * 2, axis)
    try:
        with torch.no_grad():
            return list(subject.module.named(*tensors).values())
    except Exception:
        return None


def _open(subject: Subject, places: Sequence[tuple[int, int]], name: str) -> None:
    for position, axis in places:
        dims = list(subject.inputs[position].dims or ())
        subject.inputs[position] = subject.inputs[position]._replace(dims=[*dims[:axis], name, *dims[axis + 1 :]])


def with_dynamic(subject: Subject, every: bool) -> Subject:
    """The first axis is the batch if twice the rows give twice the results. ``every`` opens the others too.

    Axes that have one size at one position change together, as ids and their mask do.
    """
    groups: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for position, tensor in enumerate(subject.example):
        for axis, size in enumerate(tensor.shape):
            groups.setdefault((axis, size), []).append((position, axis))
    once = _results(subject, ())
    if once is None:
        return subject
    for number, ((axis, size), places) in enumerate(groups.items()):
        if number == 0 and (0, 0) in places:
            twice = _results(subject, places)
            if twice and all(two.shape[:1] == (2 * len(one),) for one, two in zip(once, twice) if one.ndim):
                _open(subject, places, "batch")
                continue
        if every and (size > 1 or axis < 2) and _results(subject, places) is not None:
            first = subject.inputs[places[0][0]]
            _open(subject, places, _PICTURE.get((len(first.dims or ()), axis), f"size_{number}"))
    return subject
