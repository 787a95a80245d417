"""A diffusers pipeline: record what its networks are given, run it with others in their place, and save it."""

from __future__ import annotations

import base64
import inspect
import io
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from probes.api.errors import stage
from probes.api.models import HubModel
from probes.backends.torch import Recording, hub
from probes.backends.torch.adapter import ModuleAdapter, from_example
from probes.backends.torch.ops import to_numpy
from probes.runtime import hub_files, npz
from probes.runtime.standalone_pipeline import (
    PIPELINE_FOLDER,
    arguments_by_name,
    decodes,
    load_network,
    method_of,
    picture_as_array,
    stand_in,
)

_STEPS, _THUMBNAIL = 4, 256


class LatentDecoder(torch.nn.Module):
    """A pipeline only decodes with its autoencoder."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, latents: torch.Tensor, **others: Any) -> Any:
        return self.vae.decode(latents, **others)


def _adapter(module: Any, arguments: Mapping[str, Any]) -> ModuleAdapter:
    return from_example(LatentDecoder(module) if decodes(module) else module, (), arguments)


def load(hub_model: HubModel) -> ModuleAdapter:
    """The component with exactly the arguments that the pipeline gave it."""
    return _adapter(hub.network(hub_model), torch.load(hub_model.recorded_arguments, weights_only=True))


def _loaded(hub_model: HubModel) -> Any:
    options = {} if hub_model.trust else {"use_safetensors": True}
    return hub_files.pretrained(import_module("diffusers").DiffusionPipeline, hub_model, **options)


@lru_cache(maxsize=1)
def open_pipeline(hub_model: HubModel) -> Any:
    pipeline = _loaded(hub_model)
    if getattr(pipeline, "safety_checker", None) is not None:
        pipeline.safety_checker = None  # a picture that it blacks out would show no error
    return pipeline.to(dtype=torch.float32)


def record(hub_model: HubModel, parts: Sequence[str], prompt: str, seed: int, folder: str) -> dict[str, Recording]:
    recorded: dict[str, Recording] = {}

    def recording(name: str, module: Any, method: Any) -> Any:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = arguments_by_name(module, method, args, kwargs)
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
            method = method_of(module)
            patches.enter_context(mock.patch.object(module, method, recording(name, module, getattr(module, method))))
        generator = torch.Generator().manual_seed(seed)
        options = {"prompt": prompt, "num_inference_steps": _STEPS, "generator": generator, "output_type": "np"}
        takes = inspect.signature(pipeline.__call__).parameters
        pipeline(**{name: value for name, value in options.items() if name in takes})
    return recorded


class PipelineRunner:
    """The original pipeline, in which optimized results stand in for the networks that ``results`` names."""

    def __init__(self, hub_model: HubModel, settings: Mapping[str, Any]) -> None:
        torch.set_num_threads(settings["threads"])
        self._pipeline = open_pipeline(hub_model)
        self._results = {name: load_network(folder) for name, folder in settings["results"].items()}

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        with ExitStack() as patches:
            for name, result in self._results.items():
                network = getattr(self._pipeline, name)
                patches.enter_context(mock.patch.object(network, method_of(network), stand_in(network, result)))
            return picture_as_array(self._pipeline, inputs)


def save(hub_model: HubModel, networks: Sequence[str], folder: str) -> None:
    """All its parts, its safety checker too. Of these networks, only the configs."""
    with stage("build"):
        pipeline, folder = _loaded(hub_model), os.path.join(folder, PIPELINE_FOLDER)
        pipeline.save_config(folder)
        for name, part in pipeline.components.items():
            if name in networks:
                (getattr(part, "save_config", None) or part.config.save_pretrained)(os.path.join(folder, name))
            elif part is not None:
                part.save_pretrained(os.path.join(folder, name))
        for config in (*Path(folder).rglob("*config.json"), Path(folder, "model_index.json")):
            hub_files.forget_places(str(config))


def thumbnails(paths: Sequence[str]) -> list[str]:
    """Each file's picture as the address of a small PNG."""
    found = []
    for values in (npz.load(path)["picture"] for path in paths):
        with stage("run"):
            picture = import_module("PIL.Image").fromarray(np.round(127.5 * (values.squeeze() + 1)).astype(np.uint8))
            picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
            picture.save(file := io.BytesIO(), "PNG")
        found.append(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
    return found
