"""Let an optimizer step float32 copies of its float16 weights, which keeps its epsilon and its state in range."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary


class MasterWeights:
    def __init__(self) -> None:
        self._masters = WeakIdKeyDictionary()

    def _master_of(self, weight: torch.Tensor) -> torch.Tensor:
        """Where the program has changed the weight since the last step, the weight counts."""
        values, master = weight.detach(), self._masters.get(weight)
        if master is None or (master.shape, master.device) != (values.shape, values.device):
            master = values.float()
        self._masters[weight] = master = torch.where(master.half() == values, master.detach(), values.float())
        master.grad = None if weight.grad is None else weight.grad.float()
        return master

    @contextmanager
    def stepped_by(self, optimizer: Any) -> Iterator[None]:
        """The state stays under the weights' own keys between steps, so that it is saved as usual."""
        places = [
            (group["params"], position, weight)
            for group in optimizer.param_groups
            for position, weight in enumerate(group["params"])
            if weight.dtype == torch.float16
        ]
        for weights, position, weight in places:
            weights[position] = self._master_of(weight)
            optimizer.state[weights[position]] = {
                name: value.float() if getattr(value, "dtype", None) == torch.float16 else value
                for name, value in optimizer.state.pop(weight, {}).items()
            }
        try:
            yield
        finally:
            for weights, position, weight in places:
                master, weights[position] = weights[position], weight
                weight.detach().copy_(master)
                master.grad = None
                if state := optimizer.state.pop(master):
                    optimizer.state[weight] = state
