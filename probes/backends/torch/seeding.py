"""Make a model draw the same random numbers again."""

from __future__ import annotations

import random
from collections.abc import Iterable

import numpy as np
import torch


def seed(number: int = 0, tensors: Iterable[torch.Tensor] = ()) -> None:
    """Also on the devices of these tensors, and on no other: only theirs are given back to a live model's owner."""
    for seed_one in (torch.default_generator.manual_seed, np.random.seed, random.seed):
        seed_one(number)
    for device in {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}:
        state = torch.Generator(device).manual_seed(number).get_state()
        getattr(torch, device.type).set_rng_state(state, *([] if device.type == "mps" else [device]))
