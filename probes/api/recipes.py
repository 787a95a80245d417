"""The ways from one form of a model to another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from probes.api.errors import BackendError
from probes.api.faults import Fault
from probes.api.models import Format, ModelSpec, Quantization, Target, TensorSpec
from probes.api.outcome import Status


class BuildRequest(NamedTuple):
    model: ModelSpec
    #: The axes that these leave dynamic are to stay so.
    inputs: tuple[TensorSpec, ...]
    #: An empty folder for the result.
    folder: str
    #: Each call's .npz file. The first example is the typical one.
    examples: Sequence[str]
    calibration: Sequence[str] = ()


class Artifact(NamedTuple):
    """What a recipe built. Its file is alone in its folder, but for its weights."""

    path: str
    #: Empty where they are those of the model that it was made from.
    outputs: Sequence[str] = ()
    dtype: str = ""
    #: What had to be done to the model or its converter, each with the nodes that it was done to.
    changes: Mapping[str, Sequence[str]] = {}
    #: By dynamic axis: the largest size that it takes.
    limits: Mapping[str, int] = {}


@dataclass(frozen=True)
class Recipe:
    """One step from a model to an artifact, with its options as fields. Recipes chain."""

    takes: ClassVar[Format]
    gives: ClassVar[Format]
    #: The backend in whose worker it is built, and further packages that it needs there.
    tool: ClassVar[str]
    packages: ClassVar[tuple[str, ...]] = ()
    #: Among the routes to one backend, the lowest is tried first.
    rank: ClassVar[int] = 1
    #: It runs the model's Python code on the example, and keeps what that did there.
    runs_on_example: ClassVar[bool] = False
    #: It does not even notice a decision on a size or a value, as ``torch.export`` does.
    traces: ClassVar[bool] = False
    #: What a finding calls the thing that it builds for.
    title: ClassVar[str] = ""

    def describe(self) -> str:
        """How the result was made, in a few words. Empty if that goes without saying."""
        return ""

    def code(self, inputs: Sequence[TensorSpec], outputs: Sequence[str], example: Mapping[str, Sequence[int]]) -> str:
        """Lines of Python that do the same and write ``model.onnx``, if there are such. ``example`` has shapes."""
        return ""

    def for_target(self, target: Target) -> Recipe:
        """With the options that depend on the device or the dtype."""
        return self

    def build(self, request: BuildRequest) -> Artifact:
        """Raises ``BackendError`` if the tool refuses."""
        raise NotImplementedError


class Tuner(Recipe):
    """It gives up no precision, and may make the model faster on its runtime."""

    #: What its path is called.
    variant: ClassVar[str]
    #: It takes so long that it is tried only where its runtime is the fastest so far.
    is_slow: ClassVar[bool] = False
    #: It changes nothing in a model without attention.
    needs_attention: ClassVar[bool] = False


class LayerCounts(NamedTuple):
    """How many layers with constant weights a graph has, by kind."""

    products: int
    convolutions: int
    tables: int
    has_attention: bool = False


class Layer(NamedTuple):
    """Nodes that are rounded together, or kept in float together."""

    nodes: tuple[str, ...]
    #: Its multiplications in one call, and the number of its weights.
    work: float
    weights: int
    #: The power of the error in the worst output when only it is rounded, as a share of that output's.
    noise: float = 0.0


@dataclass(frozen=True)
class Quantizer(Recipe):
    """A recipe for int8 or int4. The search refines it through these fields."""

    quantization: ClassVar[Quantization]
    dtype: ClassVar[str] = "int8"
    #: What the layers that it keeps are in.
    kept_dtype: ClassVar[str] = "float"
    #: The devices that it is for. Empty means all.
    devices: ClassVar[tuple[str, ...]] = ()
    #: The names of the nodes that it does not round, or rounds more finely.
    keep: tuple[str, ...] = ()
    #: Weights of 7 bits, whose products cannot saturate.
    seven_bits: bool = False
    #: The smallest file is wanted, also where that costs time.
    smallest: bool = False

    def _settings(self) -> dict[str, bool]:
        """What each is called, and whether it is on."""
        kept = "1 layer" if len(self.keep) == 1 else f"{len(self.keep)} layers"
        return {"7-bit weights": self.seven_bits, f"{kept} kept in {self.kept_dtype}": bool(self.keep)}

    def describe(self) -> str:
        return ", ".join(name for name, is_on in self._settings().items() if is_on)

    def layers(self, model: ModelSpec) -> LayerCounts:
        raise NotImplementedError

    def unsuited(self, layers: LayerCounts) -> str:
        """Why it is not worth building for such a model, or nothing."""
        has_weights = layers.products or layers.convolutions or layers.tables
        return "" if has_weights else "the model has no layer that it would quantize"

    def preparation(self) -> tuple[Recipe, ...]:
        """Steps before it that fit the float model to the calibration samples. Its tries share them."""
        return ()

    @property
    def is_fitted(self) -> bool:
        """Its weights depend on the calibration samples."""
        return bool(self.preparation())

    def disabled_passes(self) -> tuple[str, ...]:
        """The runtime's graph passes that would undo what it did."""
        return ()

    def finer_options(self, layers: LayerCounts) -> Sequence[dict[str, Any]]:
        """Values for its fields that cost no speed, and may round more finely. The likeliest come first."""
        return ()

    def coarser(self) -> Sequence[Quantizer]:
        """Versions of it that may be faster."""
        return ()

    def sensitivity(self, request: BuildRequest) -> list[Layer]:
        """Measures each layer that it would round. Raises ``BackendError`` if that cannot be done."""
        return []


def conversion_error(message: str, lacking: Sequence[tuple[str, str]], blamed: Sequence[Fault] = ()) -> BackendError:
    """``lacking`` has the module and the op for each use of an op that the converter has no translation for."""
    faults = [Fault("converter-lacks-op", module=module, op=op) for module, op in lacking]
    if any(op.rpartition(":")[2] in message for _, op in lacking):
        faults[0] = faults[0]._replace(detail=message)
    elif not blamed:  # it stopped at something else than the ops that it lacks
        blamed = [Fault("conversion-fails", message)]
    return BackendError(Status.UNSUPPORTED, "convert", message, [*faults, *blamed])
