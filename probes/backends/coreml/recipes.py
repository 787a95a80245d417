"""The ways to a Core ML package, and the jobs that measure what palettes would do to one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from probes.api.backend import path_of
from probes.api.models import BATCH, MODULE, ModelSpec, RunnerConfig, Target, TensorSpec
from probes.api.recipes import Artifact, BuildRequest, Recipe
from probes.api.trials import Fidelity, Sample
from probes.backends.coreml import PACKAGE
from probes.runtime import loading, npz

_MOST_ROWS, _LONGEST = 64, 512


def axis_limits(inputs: Sequence[TensorSpec], calls: Sequence[str]) -> dict[str, int]:
    """Core ML wants a greatest size for every dynamic axis."""
    limits: dict[str, int] = {}
    for feeds in map(npz.load, calls):
        for spec in inputs:
            for axis, name in spec.dynamic_axes.items():
                least = limits.get(name, _MOST_ROWS if name == BATCH else _LONGEST)
                limits[name] = max(least, 2 * feeds[spec.name].shape[axis])
    return limits


@dataclass(frozen=True)
class Convert(Recipe):
    takes, gives = MODULE, PACKAGE
    tool = "coreml"
    title = "Core ML"
    runs_on_example = traces = True
    dtype: str = "float32"
    #: The oldest iOS that the package supports. 0 is the usual one.
    oldest_os: int = 0

    def for_target(self, target: Target) -> Recipe:
        return replace(self, dtype=target.dtype)

    def build(self, request: BuildRequest) -> Artifact:
        loading.require("coreml", "this conversion")
        from probes.backends.coreml import converting

        limits = axis_limits(request.inputs, request.examples)
        return converting.convert(request, self.dtype, limits, self.oldest_os)._replace(limits=limits)


class Layer(NamedTuple):
    """A weight that can have a palette."""

    #: What the package calls it, and what the model does.
    key: str
    name: str
    size: int
    #: Without a palette.
    bits: int


@dataclass(frozen=True)
class Palettize(Recipe):
    takes = gives = PACKAGE
    tool = "coreml"
    title = "Core ML"
    #: Every layer, with the bits that it is to have.
    layers: tuple[tuple[Layer, int], ...]

    def build(self, request: BuildRequest) -> Artifact:
        from probes.backends.coreml import palettes

        return Artifact(palettes.apply(path_of(request.model), dict(self.layers), request.folder))


class Profile(NamedTuple):
    """What replaying a package showed of it."""

    layers: list[Layer]
    #: Roughly the multiplications of one call.
    work: int


@dataclass(frozen=True)
class PaletteProbe:
    """Replays a package with other weights than it stores, which is far quicker than writing each."""

    config: RunnerConfig
    logits: Sequence[str]

    def profile(self, original: ModelSpec, samples: Sequence[Sample]) -> Profile:
        from probes.backends.coreml import measuring

        return measuring.profile(self.config, original, samples)

    def fidelity(self, samples: Sequence[Sample], bits: Mapping[str, int]) -> Fidelity:
        """Against the original, with palettes of these sizes."""
        from probes.backends.coreml import measuring

        return measuring.fidelity_with(self.config, samples, self.logits, bits)

    def noise(self, samples: Sequence[Sample], layers: Sequence[str], sizes: Sequence[int]) -> list[list[list[float]]]:
        """By layer, size and output: the noise when that layer alone has a palette."""
        from probes.backends.coreml import measuring

        return measuring.sensitivity(self.config, samples, self.logits, layers, sizes)
