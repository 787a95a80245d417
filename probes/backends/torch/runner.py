"""Runs a model in torch."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten


def _rebuilt(path: str, settings: Mapping[str, Any]) -> Callable[..., Any]:
    """A model that cannot be exported is built by its own code again, and gets the weights that were measured."""
    sys.path.append(os.path.dirname(os.path.abspath(path)))
    model, example = runpy.run_path(path)[settings["function"]]()
    model.float().load_state_dict(torch.load(f"{path[:-3]}.pt", weights_only=True))
    model.eval().to(settings["device"], getattr(torch, settings["dtype"]))
    leaves, layout = tree_flatten(example if isinstance(example, (dict, tuple, list)) else (example,))

    def forward(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        call = tree_unflatten([next(given) if hasattr(leaf, "shape") else leaf for leaf in leaves], layout)
        return model(**call) if isinstance(call, dict) else model(*call)

    return forward


def _loaded(path: str, settings: Mapping[str, Any]) -> Callable[..., Any]:
    if path.endswith(".py"):
        return _rebuilt(path, settings)
    with open(path, "rb") as file:
        if path.endswith(".pt2"):
            return torch.export.load(file).module()
        return getattr(torch.jit, "_serialization", torch.jit).load(file)  # from 2.16 on it is only there


class Runner:
    """``model`` is a file, or a function in memory. With no ``outputs``, that function names them in a dict."""

    def __init__(self, model: str | Callable[..., Any], settings: Mapping[str, Any], outputs: Sequence[str]) -> None:
        torch.set_num_threads(settings["threads"])
        self._model = _loaded(model, settings) if isinstance(model, str) else model
        if settings.get("compile"):
            self._model = torch.compile(self._model)
        self._device, self._dtype = settings["device"], getattr(torch, settings["dtype"])
        self._inputs, self._outputs = settings["inputs"], outputs

    def _to_array(self, tensor: torch.Tensor) -> Any:
        tensor = tensor.detach().cpu()
        narrowed = tensor.dtype == torch.bfloat16 or tensor.dtype == self._dtype == torch.float16
        return (tensor.dequantize() if tensor.is_quantized else tensor.float() if narrowed else tensor).numpy()

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        given = [torch.tensor(inputs[name]) for name in self._inputs]
        tensors = [tensor.to(self._device, self._dtype if tensor.is_floating_point() else None) for tensor in given]
        with torch.no_grad():
            result = self._model(*tensors)
        arrays = [self._to_array(leaf) for leaf in tree_flatten(result)[0] if isinstance(leaf, torch.Tensor)]
        return dict(zip(self._outputs or result, arrays))
