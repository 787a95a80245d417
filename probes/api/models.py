"""Where a model is, what it takes, and where it is to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Dict, NamedTuple, NewType, Union

from probes.api.outcome import Cell

#: How a model is stored, by the name that messages use. A backend may bring formats of its own.
Format = NewType("Format", str)
MODULE, ONNX, OPENVINO_IR = Format("torch.nn.Module"), Format("ONNX"), Format("OpenVINO IR")


@dataclass(frozen=True)
class ModelFile:
    """A model in a runtime's own file: one that the user named, or one that a recipe built."""

    path: str
    format: Format


@dataclass(frozen=True)
class ExportedProgram:
    """A ``.pt2`` file from ``torch.export``."""

    path: str
    format: Format = MODULE


@dataclass(frozen=True)
class ScriptedModel:
    """A TorchScript file. ``inputs`` and ``shapes`` are as the user gave them, and show what it takes."""

    path: str
    inputs: str = ""
    shapes: tuple[str, ...] = ()
    #: The height and width of its pictures, if the user said them.
    picture_size: tuple[int, ...] = ()
    format: Format = MODULE


@dataclass(frozen=True)
class ModelFunction:
    """A function that returns a module and its example. ``place`` is a ``.py`` file or a module's name."""

    place: str
    function: str
    format: Format = MODULE


@dataclass(frozen=True)
class HubModel:
    """A transformers or diffusers model, by its hub id or its folder."""

    name: str
    task: str = ""
    component: str = ""
    trust: bool = False
    #: A file with the arguments that its pipeline gave the component, if a run was recorded.
    recorded_arguments: str = ""
    #: A branch, tag or commit on the hub. Empty for the main branch.
    revision: str = ""
    #: Of a generative model: its decoder or its encoder, and whether the decoder takes a key-value cache.
    network: str = ""
    has_cache: bool = True
    format: Format = MODULE


@dataclass(frozen=True)
class LiveModel:
    """A module in the caller's process, by the key that it was registered under."""

    key: str
    format: Format = MODULE


#: All that a worker needs to load a model.
ModelSpec = Union[ModelFile, ExportedProgram, ScriptedModel, ModelFunction, HubModel, LiveModel]
BATCH = "batch"
#: The dtypes of quantized paths.
QUANTIZED = ("int8", "int4")
#: One of these says what a hub model is.
HUB_FILES = ("config.json", "model_index.json")


class TensorSpec(NamedTuple):
    """An input. A dynamic axis is a text: its name, or empty. ``dims`` is None if even the rank is open."""

    name: str
    dtype: str
    dims: tuple[int | str, ...] | None
    #: The model has a default for it.
    optional: bool = False
    #: For an index: the size of the table that it reads.
    table_size: int | None = None

    @property
    def dynamic_axes(self) -> dict[int, str]:
        return {axis: dim for axis, dim in enumerate(self.dims or ()) if isinstance(dim, str)}

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.dims is None:
            return True
        sizes = zip(self.dims, shape)
        return len(shape) == len(self.dims) and all(isinstance(dim, str) or dim == size for dim, size in sizes)

    def with_sizes(self, sizes: Mapping[Any, int]) -> TensorSpec:
        """With the dynamic axes of these names fixed."""
        return self._replace(dims=tuple(sizes.get(dim, dim) for dim in self.dims or ()))

    def describe(self) -> str:
        if self.dims is None:
            return f"{self.dtype} any shape"
        return f"{self.dtype} [{', '.join(str(dim) or '?' for dim in self.dims)}]"


class Signature(NamedTuple):
    """What a model takes and gives. A module's outputs are known only once it has run."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[str, ...] = ()
    dtype: str = "float32"
    weight_bytes: int = 0
    #: For a hub model: what it was loaded for, and the commit that it came from.
    task: str = ""
    commit: str = ""


class Network(NamedTuple):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[str, ...]


class Generation(NamedTuple):
    """How a model generates."""

    #: For ``probes.prediction.loop``, as a manifest stores them.
    settings: Mapping[str, Any]
    networks: Mapping[str, Network]
    architecture: str
    why_no_cache: str = ""
    #: The settings of its generation config that the loop lacks.
    rules_not_followed: Sequence[str] = ()
    #: By dynamic axis: the largest size for which its exports are right.
    limits: Mapping[str, int] = {}
    #: It is a decoder alone, with rotary embeddings and a cache.
    is_llama_like: bool = False


class Quantization(Enum):
    """What is rounded, and how the ranges of activations are found. The search takes them in this order."""

    DYNAMIC = "dynamic"
    WEIGHTS = "weights"
    STATIC = "static"
    PALETTES = "palettes"

    @property
    def rounds_activations(self) -> bool:
        return self in (Quantization.DYNAMIC, Quantization.STATIC)


class Target(NamedTuple):
    """Where a model is to run, and in which precision."""

    backend: str
    device: str
    dtype: str
    quantization: Quantization | None = None
    #: In int8: the dtype of all that is not quantized.
    float_dtype: str = "float32"
    #: The name of the ``Tuner`` that it went through, if it is not the plain model.
    tuning: str = ""
    #: Its weights depend on the calibration samples.
    is_fitted: bool = False

    @property
    def is_calibrated(self) -> bool:
        """It is fitted to some inputs, and must be verified on others."""
        return self.is_fitted or self.quantization in (Quantization.STATIC, Quantization.PALETTES)

    @property
    def compute_dtype(self) -> str:
        """The float dtype that the runtime is asked for."""
        return self.float_dtype if self.dtype in QUANTIZED else self.dtype

    @property
    def kernel_dtype(self) -> str:
        """The dtype that its products run in. Weights alone are widened again before they are used."""
        return self.float_dtype if self.quantization is Quantization.WEIGHTS else self.dtype

    def cell(self, op: str) -> Cell:
        return Cell(self.backend, self.device, self.kernel_dtype, op)


#: A runner's options, as a manifest stores them. Only their own backend reads them.
RunnerSettings = Dict[str, Any]


class RunnerConfig(NamedTuple):
    """A model with all that its runner is opened with."""

    runtime: str
    model: ModelSpec
    settings: RunnerSettings
    outputs: tuple[str, ...]
    #: A result folder's ``run.py``, if the model is to be opened through it, as its users will.
    script: str = ""
    #: A ``Generation``'s settings, if a loop is to drive it.
    generation: Mapping[str, Any] | None = None


def axis_sizes(inputs: Sequence[TensorSpec], call: Mapping[str, Any]) -> dict[str, int]:
    """Of each dynamic axis, in a call's arrays."""
    return {name: call[spec.name].shape[axis] for spec in inputs for axis, name in spec.dynamic_axes.items()}
