"""Load a torch model from where the user keeps it. Its float32 form on the CPU is the original."""

from __future__ import annotations

import copy
import json
import random
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import torch

from probes.backends.torch import axes, hub_inputs, pipelines
from probes.backends.torch.ops import to_numpy
from probes.backends.torch.subject import Subject, from_example, subject_of
from probes.models import calls, user_code
from probes.outcome import UNSUPPORTED
from probes.stages import Stopped, stage

#: The subjects of models that live in this process, by the ``target`` of their source.
LIVE: dict[str, Subject] = {}


def _from_factory(source: dict[str, Any]) -> Subject:
    """Seeded, so that a model with random weights is the same one in every worker."""
    for seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
        seed(0)
    made = user_code.call(source["target"])
    if not (isinstance(made, (tuple, list)) and len(made) == 2 and isinstance(made[0], torch.nn.Module)):
        raise Stopped(
            UNSUPPORTED, "build", f"it must return (module, example_inputs), and returned a {type(made).__name__}"
        )
    return subject_of(made[0].eval().float().cpu(), made[1])


def _from_caller(source: dict[str, Any]) -> Subject:
    subject = copy.copy(LIVE[source["target"]])
    subject.inputs = list(subject.inputs)
    return subject


def _from_program(source: dict[str, Any]) -> Subject:
    with open(source["target"], "rb") as file:
        program = torch.export.load(file)
    with suppress(ImportError):  # before 2.5 it stays where it was exported
        program = import_module("torch.export.passes").move_to_device_pass(program, source.get("device", "cpu"))
    subject = from_example(program.module().float(), *program.example_inputs)
    user_inputs = program.graph_signature.user_inputs
    values = [
        node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder" and node.name in user_inputs
    ]
    shapes = [
        [size if isinstance(size, int) else str(size) for size in value.shape]
        for value in values
        if isinstance(value, torch.Tensor)
    ]
    subject.inputs = [port._replace(dims=dims) for port, dims in zip(subject.inputs, shapes)]
    return subject


_LOADERS = {
    "factory": _from_factory,
    "program": _from_program,
    "hub": hub_inputs.load,
    "recorded": pipelines.load,
    "live": _from_caller,
}


@lru_cache(maxsize=1)
def _load(text: str) -> Subject:
    source = json.loads(text)
    with stage("build"):
        subject = _LOADERS[source["kind"]](source)
    says_its_axes = source["kind"] in ("hub", "program")
    return subject if says_its_axes else axes.with_dynamic(subject, source.get("every_axis", False))


def load(source: dict[str, Any]) -> Subject:
    """The last model stays loaded, since job after job asks for it."""
    return _load(json.dumps(source, sort_keys=True))


def forget() -> None:
    _load.cache_clear()


def describe(source: dict[str, Any], example: str) -> dict[str, Any]:
    """Its inputs. If it brings an example call, that is written to the file ``example``."""
    subject = load(source)
    if subject.example:
        arrays = [to_numpy(tensor.float() if tensor.is_floating_point() else tensor) for tensor in subject.example]
        calls.save(example, dict(zip(subject.module.names, arrays)))
    return {"inputs": subject.inputs, "dtype": "float32", "has_example": bool(subject.example)}
