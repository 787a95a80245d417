"""Run an optimized model. This text is copied into its folder's script, so it imports nothing of optdoctor."""

from __future__ import annotations

import os
import runpy
import sys
from typing import Any, Callable

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten


def _rebuilt(path: str, settings: dict[str, Any]) -> Callable[..., Any]:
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


def open_runner(path: str, settings: dict[str, Any], outputs: list[str]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    torch.set_num_threads(settings["threads"])
    device, dtype = settings["device"], getattr(torch, settings["dtype"])
    with open(path, "rb") as file:
        if path.endswith(".py"):
            model = _rebuilt(path, settings)
        else:
            model = torch.export.load(file).module() if path.endswith(".pt2") else torch.jit.load(file)

    def run(inputs: dict[str, Any]) -> dict[str, Any]:
        tensors = [torch.tensor(inputs[name]) for name in settings["inputs"]]
        with torch.no_grad():
            result = model(*(tensor.to(device, dtype if tensor.is_floating_point() else None) for tensor in tensors))
        results = [leaf.cpu() for leaf in tree_flatten(result)[0] if isinstance(leaf, torch.Tensor)]
        return {name: (leaf.float() if leaf.dtype == dtype else leaf).numpy() for name, leaf in zip(outputs, results)}

    return run
