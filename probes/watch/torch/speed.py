"""Find out whether the CPU computes a program's 16-bit products many times slower than float32 ones."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map

from probes import dtypes
from probes.backends.torch import retry
from probes.backends.torch.float32_reference import has_values
from probes.backends.torch.notes import Notes
from probes.backends.torch.retry import name_of, tensors_in
from probes.runtime import timer

_PRODUCTS = ("mm", "addmm", "bmm", "convolution")
_SLOWER, _LEAST_MILLISECONDS, _LEAST_VALUES, _MOST_TRIES = 4, 1, 20_000, 3


class SlowProducts:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._tries: Counter[tuple[torch.dtype, bool]] = Counter()
        self._slow: set[torch.dtype] = set()

    def after(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if getattr(result, "dtype", None) not in retry.HALVES or name_of(op) not in _PRODUCTS:
            return
        kind = result.dtype, name_of(op) == "convolution"
        is_known = result.dtype in self._slow or self._tries[kind] >= _MOST_TRIES
        is_small = sum(tensor.numel() for tensor in tensors_in((args, result))) < _LEAST_VALUES
        if is_known or is_small or result.device.type != "cpu" or not has_values(result):
            return
        self._tries[kind] += 1
        try:
            narrow = timer.turn(partial(op, *args, **kwargs))
        except retry.REFUSALS:  # it has no kernel, and ran wider
            return
        wide_args, wide_kwargs = tree_map(retry.converter(retry.wider), (args, kwargs))
        wide = timer.turn(partial(op, *wide_args, **wide_kwargs))
        if narrow >= max(_LEAST_MILLISECONDS, _SLOWER * wide):
            self._slow.add(result.dtype)
            times = f"{narrow:.3g} ms in {dtypes.canonical(result.dtype)} and {wide:.3g} ms in float32"
            message = f"it takes {times}: {narrow / wide:.0f} times as long"
            self._notes.note("slow-dtype", name_of(op), message, "float32", result)
