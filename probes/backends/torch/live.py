"""Give a module in the caller's process a spec, so that the jobs that run there can load it."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten

from probes import dtypes
from probes.api.errors import stage
from probes.api.models import LiveModel
from probes.backends.torch.adapter import FlatModule, ModuleAdapter, adapter_of, training_modules
from probes.backends.torch.dry_run import Cast
from probes.backends.torch.preserve_state import unwrapped

REGISTERED: dict[str, ModuleAdapter] = {}


@contextmanager
def registered(adapter: ModuleAdapter) -> Iterator[LiveModel]:
    key = uuid.uuid4().hex
    REGISTERED[key] = adapter
    try:
        yield LiveModel(key)
    finally:
        del REGISTERED[key]


def float32_copy(model: torch.nn.Module, example: Any) -> ModuleAdapter:
    """In evaluation mode, on the CPU. Raises ``BackendError`` if the model cannot be copied."""
    # Only leaves can be copied, and weight_norm keeps a computed weight on its module.
    held = [*(value for module in model.modules() for value in vars(module).values()), *tree_flatten(example)[0]]
    leaves = {id(value): value.detach().clone() for value in held if isinstance(value, torch.Tensor)}
    with stage("build"):
        own, own_example = copy.deepcopy((model, example), leaves)
        adapter = adapter_of(own.eval().float().cpu(), own_example)
    adapter.left_training = training_modules(model)
    return adapter


class _InPlace(ModuleAdapter):
    """It stays in its own dtype and on its own device, and its inputs go there."""

    def tensors(
        self, feeds: Mapping[str, np.ndarray], device: str = "cpu", dtype: str = "float32"
    ) -> tuple[torch.Tensor, ...]:
        return tuple(torch.tensor(feeds[spec.name]).to(like) for spec, like in zip(self.inputs, self.example))

    def feedable_example(self) -> list[torch.Tensor]:
        return [tensor.clone() for tensor in self.example]

    def moved(self, device: str, dtype: str) -> FlatModule:
        def call(model: Any, tensors: dict[str, torch.Tensor]) -> Any:
            placed = {name: tensor.to(like) for (name, tensor), like in zip(tensors.items(), self.example)}
            return self.module.call(model, placed)

        return FlatModule(self.module.model, self.module.names, call)


@contextmanager
def in_place(
    model: torch.nn.Module, example: Any, dtype: str | None, device: str | None, trains: bool
) -> Iterator[LiveModel]:
    """The model itself, which may be one that cannot be copied. It is given back as it was.

    With ``trains``, training mode is what its owner means it to be in.
    """
    left_training = [] if trains else training_modules(unwrapped(model))
    cast = Cast(model, example, dtype, device, force=dtype is not None, evaluating=True)
    with cast.running() as (plain, tensors):
        inputs = [spec._replace(dtype=dtypes.canonical(tensor.dtype)) for spec, tensor in zip(plain.inputs, tensors)]
        adapter = _InPlace(plain.module.model, inputs, plain.module.call, tensors, dtypes.canonical(cast.dtype))
        adapter.constants, adapter.takes_plain_tensors = plain.constants, plain.takes_plain_tensors
        adapter.left_training = left_training
        with registered(adapter) as spec:
            yield spec
