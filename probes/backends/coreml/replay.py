"""A runner for a package that Core ML cannot run here. It shows the error of the conversion and of the weights."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from typing import Any

import coremltools as ct

from probes.api.backend import path_of
from probes.api.errors import BackendError
from probes.api.models import ModelSpec, RunnerConfig
from probes.api.outcome import Status
from probes.backends.coreml import program, targets
from probes.dtypes import FLOAT16_MAX

_HALF = import_module("coremltools.converters.mil.mil.types").fp16


def runs_here(package: ModelSpec) -> bool:
    needed = targets.of_specification(ct.models.utils.load_spec(path_of(package)).specificationVersion)
    if needed > targets.newest_known(int(ct.__version__.partition(".")[0])):
        why = f"it takes coremltools {targets.RELEASES[needed].coremltools} or later to open this package"
        raise BackendError(Status.UNAVAILABLE, "load", why)
    return targets.newest_here() >= needed


class Replay:
    """``weights`` take the place of the stored ones of those names."""

    def __init__(self, config: RunnerConfig, weights: Mapping[str, Any] | None = None) -> None:
        self._config, self._weights = config, weights

    @cached_property
    def program(self) -> program.Program:
        """Read at the first call, since a program that this cannot read may still be right."""
        return program.opened(path_of(self._config.model))

    def arrays(self, inputs: Mapping[str, Any]) -> list[Any]:
        return [inputs[name] for name in self._config.settings["inputs"]]

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._config.outputs, self.program.run(self.arrays(inputs), self._weights)))

    def overflows(self, inputs: Mapping[str, Any]) -> list[str]:
        """The float16 ops whose results do not fit it. The replay computes in float32, and would hide them."""
        found = []

        def watch(op: Any, values: program.Values) -> None:
            for result in (values[output.name] for output in op.outputs if output.dtype == _HALF):
                if result.numel() and result.nan_to_num(0, 0, 0).abs().max() > FLOAT16_MAX:
                    found.append(f"{op.name} ({op.op_type})")

        self.program.run(self.arrays(inputs), watch=watch)
        return found
