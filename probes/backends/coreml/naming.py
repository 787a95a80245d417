"""Find which of the model's parameters a stored weight came from. Only the reports need that."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from probes.backends.torch.adapter import module_path

_FIRST_ROWS = 16


def _is_made_from(stored: np.ndarray, parameter: np.ndarray) -> bool:
    """Perhaps transposed, and with a batch norm's factor folded into each channel."""
    flat = stored.reshape(len(stored), -1)
    ways = [(flat, parameter.T), (flat, parameter)]
    if parameter.ndim > 2:
        ways.append((stored.swapaxes(0, 1), parameter.swapaxes(0, 1)))
    for one, other in ways:
        if len(one) == len(other):
            one, other = (
                part[:_FIRST_ROWS].reshape(len(part[:_FIRST_ROWS]), -1).astype(float) for part in (one, other)
            )
            lengths = np.linalg.norm(one, axis=1) * np.linalg.norm(other, axis=1)
            if np.abs((one * other).sum(1)).sum() > 0.9999 * lengths.sum():
                return True
    return False


def names(module: Any, stored: Mapping[str, np.ndarray]) -> dict[str, str]:
    """A weight that is made in another way keeps the package's name for it."""
    tensors = module.state_dict().items()
    unclaimed = {name: tensor.numpy() for name, tensor in tensors if getattr(tensor, "ndim", 0) > 1}
    spelled = {re.sub(r"\W", "_", name): name for name in unclaimed}
    found = {key: spelled.get(re.sub(r"(_to_fp16|_promoted)+$", "", key)) for key in stored}
    unclaimed = {name: values for name, values in unclaimed.items() if name not in found.values()}
    for key, values in stored.items():
        alike = (
            name for name, other in unclaimed.items() if other.size == values.size and _is_made_from(values, other)
        )
        found[key] = found[key] or next(alike, None)
        unclaimed.pop(found[key] or "", None)
    taken = list(found.values())
    return {key: module_path(name) if name and taken.count(name) == 1 else key for key, name in found.items()}
