"""A model whose inputs and precision are known."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import psutil

from doctor.wording import gist, pip, size
from matrix.errors import UsageError
from matrix.executor import Executor, Isolation
from matrix.session import Session
from probes.api.backend import path_of
from probes.api.behaviour import Behaviour
from probes.api.errors import BackendError
from probes.api.models import (
    ONNX,
    Generation,
    HubModel,
    LiveModel,
    ModelFile,
    ModelFunction,
    ModelSpec,
    ScriptedModel,
    TensorSpec,
)
from probes.api.tasks import Processing
from probes.backends import BACKENDS, reference_backend
from probes.backends.torch import BACKEND as TORCH
from probes.runtime import loading
from probes.runtime.cores import system_file

if TYPE_CHECKING:
    from doctor.models.graphs.model import OnnxModel

#: Above this many bytes an ONNX model gets a process of its own for each job.
_LARGE = 256 << 20
_SMALL = 8 << 20
_OPTIONAL_PACKAGES = {
    "transformers": "transformers",
    "diffusers": "diffusers",
    "huggingface_hub": "transformers",
    "PIL": "pillow",
    "timm": "timm",
    "torchvision": "timm",
    "tokenizers": "tokenizers",
    "soundfile": "soundfile",
    "soxr": "soxr",
}


@dataclass(frozen=True, eq=False)
class Model:
    """The user's model, or one that a recipe made from it."""

    name: str
    spec: ModelSpec
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[str, ...]
    dtype: str
    weight_bytes: int = _LARGE
    graph: OnnxModel | None = None
    #: An .npz file with the call that came with the model.
    example: str = ""
    #: The model that it was made from, and all that was changed on the way, each with its nodes.
    parent: Model | None = None
    changes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: By dynamic axis: the largest size for which it is known to be right.
    limits: Mapping[str, int] = field(default_factory=dict)
    behaviour: Behaviour = field(default_factory=Behaviour)
    #: For a hub model: what it was loaded for, and the commit that it came from.
    task: str = ""
    commit: str = ""
    #: For a result of ``optimize``: the one that its folder holds.
    processing: Processing | None = None
    #: If it is judged as it generates. It is then run by a loop, and its networks are what gets converted.
    generation: Generation | None = None
    #: Why a model that generates is judged on one forward pass all the same.
    why_one_pass: str = ""

    @property
    def lineage(self) -> list[Model]:
        """From this one back to the original."""
        return [self, *self.parent.lineage] if self.parent else [self]

    @property
    def folder(self) -> str:
        """Of a model that was built, which has that folder to itself."""
        assert self.parent
        return os.path.dirname(path_of(self.spec))

    @property
    def axes(self) -> list[str]:
        """The names of its dynamic axes."""
        return list(dict.fromkeys(name for spec in self.inputs for name in spec.dynamic_axes.values()))

    @property
    def is_dynamic(self) -> bool:
        return bool(self.axes)

    @property
    def is_random(self) -> bool:
        return bool(self.graph and self.graph.random_nodes) or self.behaviour.has("random")

    @property
    def has_guessed_axes(self) -> bool:
        """Only an example showed its inputs, so it never promised to take other sizes."""
        spec = self.lineage[-1].spec
        return isinstance(spec, ModelFunction | ScriptedModel | LiveModel) or (
            isinstance(spec, HubModel) and bool(spec.recorded_arguments)
        )

    @property
    def is_small(self) -> bool:
        """It costs so little to run that it is tried on every input, and in many more ways."""
        return self.weight_bytes <= _SMALL

    @property
    def isolation(self) -> Isolation:
        if isinstance(self.spec, LiveModel):
            return Isolation.THIS_PROCESS
        return Isolation.FRESH_WORKER if self.graph and self.graph.size > _LARGE else Isolation.SHARED_WORKER


class UnreadableModel(Exception):
    """The file is a model, and the only library that could read it does not."""


@contextmanager
def reader(session: Session, failure: str, spec: ModelSpec | None = None) -> Iterator[Executor]:
    """For jobs whose failure is the input's fault. They run where the model loads, or else in any worker."""
    installed = (backend for backend in BACKENDS.values() if session.stack.has(backend.name))
    backend = reference_backend(spec.format) if spec else next(installed, TORCH)
    if not session.stack.has(backend.name):
        command = pip(session.environment, f"install {backend.distributions[0]}")
        raise UsageError(f"{failure}: that needs {backend.title}. Add it with: {command}")
    isolation = Isolation.THIS_PROCESS if isinstance(spec, LiveModel) else Isolation.SHARED_WORKER
    try:
        yield session.executor(backend.name, "Reading", isolation)
    except BackendError as error:
        for module, package in _OPTIONAL_PACKAGES.items():
            if f"No module named '{module}'" in error.message or f"requires the {module} library" in error.message:
                command = pip(session.environment, f"install {package}")
                raise UsageError(f"{failure}: that needs {package}. Add it with: {command}") from None
        if error.stage == "convert":
            raise UnreadableModel(error.message) from None
        raise UsageError(f"{failure}: {gist(error.message, 400)}") from None


def open_onnx(path: str) -> Model:
    from doctor.models.graphs.model import OnnxModel

    graph = OnnxModel(path)
    return Model(path, ModelFile(path, ONNX), graph.inputs, graph.outputs, graph.dtype, graph.size, graph)


def ensure_custom_ops(session: Session) -> None:
    """A library that does not load is the input's fault, and not the model's."""
    backend = reference_backend(ONNX)
    if session.settings.custom_ops:
        with reader(session, "cannot use --custom-ops", ModelFile("", ONNX)) as executor:
            executor.run(loading.try_custom_ops, backend.name)


def _ensure_room(name: str, weight_bytes: int) -> None:
    """Before they are downloaded. The original stays loaded beside what is made of it."""
    container = system_file("/sys/fs/cgroup/memory.max").strip()
    memory = min(psutil.virtual_memory().total, int(container) if container.isdecimal() else sys.maxsize)
    if (needed := 2 * weight_bytes) > memory:
        raise UsageError(
            f"{name} has {size(weight_bytes)} of weights in float32, so it needs {size(needed)} of memory or more, "
            f"and this machine has {size(memory)}."
        )


def open_model(session: Session, name: str, spec: ModelSpec, every_axis: bool = False) -> Model:
    """An example does not say which axes are dynamic. The batch is tried, and with ``every_axis`` the others too."""
    if isinstance(spec, ModelFile) and spec.format == ONNX:
        ensure_custom_ops(session)
        return open_onnx(spec.path)
    example = os.path.join(session.workspace(), "example.npz")
    with reader(session, f"cannot load {name}", spec) as executor:
        if isinstance(spec, HubModel):
            _ensure_room(name, executor.run(TORCH.float32_bytes, spec))
        signature = executor.run(reference_backend(spec.format).signature, spec, example, every_axis)
    return Model(name, spec, **signature._asdict(), example=example if os.path.exists(example) else "")


def open_original(session: Session, name: str, spec: ModelSpec) -> Model:
    """For a model that is not itself on trial, so that its being unreadable is no verdict."""
    try:
        return open_model(session, name, spec)
    except UnreadableModel as error:
        raise UsageError(f"cannot load {name}: {gist(str(error), 400)}") from None


def components(session: Session, name: str, spec: ModelSpec) -> dict[str, HubModel]:
    """A pipeline's networks by name. Any other model has none."""
    if not isinstance(spec, HubModel):
        return {}
    with reader(session, f"cannot load {name}", spec) as executor:
        return {part: replace(spec, component=part) for part in executor.run(TORCH.components, spec)}
