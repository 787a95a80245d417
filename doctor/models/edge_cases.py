"""Calls that are made from a real one, to show what a conversion took for granted."""

from collections.abc import Iterator, Mapping

import numpy as np

from doctor.models.model import Model
from probes.api.models import LiveModel, ModelFunction

Feeds = Mapping[str, np.ndarray]
_MANY_ROWS, _SMALL_ROW = 67, 4096


def left_padded(call: Feeds) -> Iterator[Feeds]:
    """A converted decoder may give NaN where a position has nothing to attend to."""
    mask = call.get("attention_mask")
    if mask is not None and mask.dtype.kind in "iu" and mask.ndim == 2 and mask.shape[1] > 1:
        padded = np.ones_like(mask)
        padded[0, : max(mask.shape[1] // 4, 1)] = 0
        yield {**call, "attention_mask": padded}


def other_batches(call: Feeds, model: Model) -> Iterator[Feeds]:
    """An export may have assumed that there are several rows, or unrolled a loop over a few."""
    batched = {spec.name: call[spec.name] for spec in model.inputs if 0 in spec.dynamic_axes and spec.name in call}
    if any(len(values) > 1 for values in batched.values()):
        yield {**call, **{name: values[:1] for name, values in batched.items()}}
    # An id may stand for a whole vocabulary of logits.
    weight = sum(values[:1].size * (1 if values.dtype.kind == "f" else 100) for values in batched.values())
    if isinstance(model.spec, ModelFunction | LiveModel) and 0 < weight <= _SMALL_ROW:
        yield {**call, **{name: np.resize(one, (_MANY_ROWS, *one.shape[1:])) for name, one in batched.items()}}
