"""Calls that are made from a real one, to show what a conversion took for granted."""

from collections.abc import Iterator, Mapping

import numpy as np

from doctor.models.model import Model
from probes.api.models import LiveModel, ModelFunction

Feeds = Mapping[str, np.ndarray]
_MANY_ROWS, _SMALL_ROW = 67, 4096


def left_padded(call: Feeds) -> Iterator[Feeds]:
    """A converted decoder may give NaN where a position has nothing to attend to.

    The first row moves to the right, and keeps its first and last token: without them it is no text that a model
    could be calibrated for.
    """
    mask = call.get("attention_mask")
    if mask is not None and mask.dtype.kind in "iu" and mask.ndim == 2 and mask.shape[1] > 1:
        length = mask.shape[1]
        real = np.flatnonzero(mask[0]) if mask[0].any() else np.arange(length)
        kept = [*real[:-1][: length - max(length // 4, 1) - 1], real[-1]]
        order = [*np.setdiff1d(np.arange(length), kept), *kept]
        moved = {name: values.copy() for name, values in call.items() if values.shape[:2] == mask.shape}
        for values in moved.values():
            values[0] = values[0, order]
        moved["attention_mask"][0] = np.arange(length) >= length - len(kept)
        yield {**call, **moved}


def other_batches(call: Feeds, model: Model) -> Iterator[Feeds]:
    """An export may have assumed that there are several rows, or unrolled a loop over a few."""
    batched = {spec.name: call[spec.name] for spec in model.inputs if 0 in spec.dynamic_axes and spec.name in call}
    if any(len(values) > 1 for values in batched.values()):
        yield {**call, **{name: values[:1] for name, values in batched.items()}}
    # An id may stand for a whole vocabulary of logits.
    weight = sum(values[:1].size * (1 if values.dtype.kind == "f" else 100) for values in batched.values())
    if isinstance(model.spec, ModelFunction | LiveModel) and 0 < weight <= _SMALL_ROW:
        yield {**call, **{name: np.resize(one, (_MANY_ROWS, *one.shape[1:])) for name, one in batched.items()}}
