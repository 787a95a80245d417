"""Run a diffusers pipeline for a few steps, and record what each of its networks is given."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, wraps
from importlib import import_module
from typing import Any
from unittest import mock

import torch

from probes.api.errors import stage
from probes.api.models import HubModel
from probes.backends.torch import Recording, hub
from probes.backends.torch.adapter import ModuleAdapter, from_example
from probes.backends.torch.ops import to_numpy
from probes.runtime import hub_files, npz

_STEPS = 4


class _Decoder(torch.nn.Module):
    """A pipeline only decodes with its autoencoder."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, latents: torch.Tensor, **others: Any) -> Any:
        return self.vae.decode(latents, **others)


def _decodes(module: Any) -> bool:
    return hasattr(module, "decode") and "latent_channels" in module.config


def _adapter(module: Any, arguments: Mapping[str, Any]) -> ModuleAdapter:
    return from_example(_Decoder(module) if _decodes(module) else module, (), arguments)


def load(hub_model: HubModel) -> ModuleAdapter:
    """The component with exactly the arguments that the pipeline gave it."""
    return _adapter(hub.network(hub_model), torch.load(hub_model.recorded_arguments, weights_only=True))


@lru_cache(maxsize=1)
def open_pipeline(hub_model: HubModel) -> Any:
    options = {} if hub_model.trust else {"use_safetensors": True}
    pipeline = hub_files.pretrained(import_module("diffusers").DiffusionPipeline, hub_model, **options)
    if getattr(pipeline, "safety_checker", None) is not None:
        pipeline.safety_checker = None  # no picture leaves this run
    return pipeline.to(dtype=torch.float32)


def _by_name(method: Any, args: Sequence[Any], kwargs: Mapping[str, Any], decodes: bool) -> dict[str, Any]:
    names = ["latents"] if decodes else list(inspect.signature(method).parameters)
    given = {**dict(zip(names, args)), **kwargs}
    given = {
        name: value for name, value in given.items() if value is not None and name not in ("return_dict", "generator")
    }
    if "timestep" in given:  # a whole number for one scheduler, and a fraction for another
        rows = next(len(value) for value in given.values() if isinstance(value, torch.Tensor) and value.ndim > 1)
        given["timestep"] = torch.as_tensor(given["timestep"]).float().expand(rows).clone()
    return given


def record(hub_model: HubModel, parts: Sequence[str], prompt: str, seed: int, folder: str) -> dict[str, Recording]:
    recorded: dict[str, Recording] = {}

    def recording(name: str, module: Any, method: Any) -> Any:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = _by_name(method, args, kwargs, _decodes(module))
            if name not in recorded:
                recorded[name] = Recording(os.path.join(folder, f"{name}.pt"), [])
                torch.save(arguments, recorded[name].arguments)
            adapter, paths = _adapter(module, arguments), recorded[name].calls
            paths.append(os.path.join(folder, f"{name} {len(paths)}.npz"))
            npz.save(paths[-1], dict(zip(adapter.module.names, map(to_numpy, adapter.example))))
            return method(*args, **kwargs)

        return call

    with stage("build"), ExitStack() as patches:
        pipeline = open_pipeline(hub_model)
        for name in parts:
            module = getattr(pipeline, name)
            method = "decode" if _decodes(module) else "forward"
            patches.enter_context(mock.patch.object(module, method, recording(name, module, getattr(module, method))))
        generator = torch.Generator().manual_seed(seed)
        options = {"prompt": prompt, "num_inference_steps": _STEPS, "generator": generator, "output_type": "np"}
        takes = inspect.signature(pipeline.__call__).parameters
        pipeline(**{name: value for name, value in options.items() if name in takes})
    return recorded
