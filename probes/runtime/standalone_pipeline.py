"""Runs the diffusers pipeline in this folder, with each of its networks on the runtime that was chosen for it.

    python run.py PROMPT PICTURE.png

In Python, ``load().generate(prompts)`` gives a picture for each.
"""

from __future__ import annotations

import inspect
import json
import os
import re
import runpy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import wraps
from importlib import import_module
from typing import Any, Callable

import numpy as np
import torch

#: It holds the scheduler, the tokenizers and the networks' configs, as diffusers saves them.
PIPELINE_FOLDER = "pipeline"
#: Other arguments of a pipeline may change what its networks compute, which is fixed by now.
_OPTIONS = ("num_inference_steps", "guidance_scale", "negative_prompt", "height", "width", "output_type")


def decodes(network: Any) -> bool:
    """A pipeline only decodes with its autoencoder."""
    return hasattr(network, "decode") and "latent_channels" in network.config


def method_of(network: Any) -> str:
    return "decode" if decodes(network) else "forward"


def arguments_by_name(network: Any, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = ["latents"] if decodes(network) else list(inspect.signature(method).parameters)
    given = {**dict(zip(names, args)), **kwargs}
    given = {
        name: value for name, value in given.items() if value is not None and name not in ("return_dict", "generator")
    }
    if "timestep" in given:  # a whole number for one scheduler, and a fraction for another
        rows = next(len(value) for value in given.values() if isinstance(value, torch.Tensor) and value.ndim > 1)
        given["timestep"] = torch.as_tensor(given["timestep"]).float().expand(rows).clone()
    return given


def _arrays(arguments: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            yield from _arrays(value)
        elif isinstance(value, torch.Tensor):
            yield name, value.numpy()


class _Outputs(tuple):  # type: ignore[type-arg]
    """A pipeline reads them by position or by name."""


def _as_outputs(arrays: Mapping[str, np.ndarray]) -> _Outputs:
    """``hidden_states_0`` and so on are one output, a tuple."""
    fields: dict[str, Any] = {}
    for name, values in arrays.items():
        if numbered := re.fullmatch(r"(.*)_\d+", name):
            fields[numbered[1]] = (*fields.get(numbered[1], ()), torch.from_numpy(values))
        else:
            fields[re.sub("_out$", "", name)] = torch.from_numpy(values)
    outputs = _Outputs(fields.values())
    vars(outputs).update(fields)
    return outputs


def stand_in(network: Any, result: Callable[..., Mapping[str, np.ndarray]]) -> Callable[..., Any]:
    """For the network's method, with an optimized result behind it."""
    method = getattr(network, method_of(network))

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> _Outputs:
        return _as_outputs(result(**dict(_arrays(arguments_by_name(network, method, args, kwargs)))))

    return call


def picture_from(pipeline: Any, prompt: str, seed: int | None, **options: Any) -> Any:
    """An unconditional pipeline has no use for the prompt."""
    takes = inspect.signature(pipeline.__call__).parameters
    if unknown := [name for name in options if name not in _OPTIONS or name not in takes]:
        raise TypeError(f"the pipeline takes {', '.join(name for name in _OPTIONS if name in takes)}, not {unknown[0]}")
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return pipeline(**({"prompt": prompt} if "prompt" in takes else {}), generator=generator, **options)[0][0]


def picture_as_array(pipeline: Any, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """From -1 to 1, so that its brightness does not count as signal."""
    picture = picture_from(pipeline, str(inputs["prompt"]), int(inputs["seed"]), output_type="np")
    return {"picture": 2 * np.asarray(picture, np.float32) - 1}


def _without_weights(library: str, name: str, folder: str) -> Any:
    """The pipeline reads its config. Its memory is never touched, and so takes none."""
    kind = getattr(import_module("diffusers" if library == "diffusers" else "transformers"), name)
    with torch.device("meta"):
        if library == "diffusers":
            return kind.from_config(kind.load_config(folder)).to_empty(device="cpu")
        return kind(kind.config_class.from_pretrained(folder)).to_empty(device="cpu")


class LoadedPipeline:
    """A pipeline's result folder, ready to run. ``open_network`` opens one of the folders in it."""

    def __init__(self, folder: str, open_network: Callable[[str], Any]) -> None:
        saved, kind = os.path.join(folder, PIPELINE_FOLDER), import_module("diffusers").DiffusionPipeline
        with open(os.path.join(folder, "manifest.json"), "rb") as file:
            names = json.load(file)["components"]
        index, networks = kind.load_config(saved), {}
        for name in names:
            library, class_name = index[name]
            network = networks[name] = _without_weights(library, class_name, os.path.join(saved, name))
            setattr(network, method_of(network), stand_in(network, open_network(os.path.join(folder, name))))
        self.pipeline = kind.from_pretrained(saved, **networks)
        self.pipeline.set_progress_bar_config(disable=True)

    def generate(self, prompts: str | Iterable[str], *, seed: int | None = None, **options: Any) -> list[Any]:
        """A Pillow image for each prompt. With a ``seed``, each begins from the same noise.

        The options are diffusers' ``num_inference_steps``, ``guidance_scale``, ``negative_prompt``, ``height``,
        ``width`` and ``output_type``.
        """
        listed = [prompts] if isinstance(prompts, str) else prompts
        return [picture_from(self.pipeline, prompt, seed, **options) for prompt in listed]


def load_network(folder: str) -> Any:
    return runpy.run_path(os.path.join(folder, "run.py"))["load"]()


def load() -> LoadedPipeline:
    return LoadedPipeline(os.path.dirname(os.path.abspath(__file__)), load_network)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(f"usage: python {sys.argv[0]} PROMPT PICTURE.png")
    load().generate(sys.argv[1])[0].save(sys.argv[2])
