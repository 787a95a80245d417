"""Convert a traced op to an ML program, and run it where Core ML can."""

from __future__ import annotations

import shutil
import weakref
from collections import deque
from importlib import import_module
from typing import Any

import numpy as np

from probes.api.backend import Execution
from probes.api.errors import BackendError, stage
from probes.api.outcome import Status
from probes.backends.coreml import fed_type, stored_type, targets
from probes.backends.torch.expression import captured
from probes.case import Case
from probes.runtime.loading import deferred

with deferred("coremltools.optimize.torch"):  # it loads torch's distributed training
    import coremltools as ct

#: Core ML lets go of an input later, on a thread without the GIL. If that freed the array, Python would crash.
_fed: deque[Any] = deque(maxlen=1000)


def usual_target() -> Any:
    """iOS 17, which is macOS 14, unless this coremltools or this Mac is older."""
    older_mac = 0 < targets.newest_here() < 17
    return ct.target.iOS16 if older_mac else getattr(ct.target, "iOS17", ct.target.iOS16)


def convert(module: Any, feeds: dict[str, np.ndarray], dtype: str) -> Any:
    inputs = [
        ct.TensorType(name=name, shape=values.shape or (1,), dtype=np.dtype(stored_type(values.dtype.kind)).type)
        for name, values in feeds.items()
    ]
    return ct.convert(
        module,
        inputs=inputs,
        convert_to="mlprogram",
        minimum_deployment_target=usual_target(),
        compute_precision=ct.precision.FLOAT16 if dtype == "float16" else ct.precision.FLOAT32,
        compute_units=ct.ComputeUnit.CPU_ONLY,
        skip_model_load=not targets.newest_here(),
    )


def predict(model: Any, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    if not targets.newest_here():
        raise BackendError(Status.UNVERIFIED, None, "converted, and not run: Core ML predicts only on macOS")
    stored = {name: np.atleast_1d(values).astype(fed_type(values.dtype.kind)) for name, values in feeds.items()}
    _fed.append(stored)
    with stage("run"):
        results = model.predict(stored)
    return [results[output.name] for output in model.get_spec().description.output]


def _with_int8_weights(model: Any) -> Any:
    optimize = ct.optimize.coreml
    config = optimize.OptimizationConfig(optimize.OpLinearQuantizerConfig(weight_threshold=0))
    return optimize.linear_quantize_weights(model, config)


def _reuse_symbols() -> None:
    """Every conversion numbers new symbolic sizes, and keeps a type for each for ever. Count from 0 again."""
    program: Any = import_module("coremltools.converters.mil.mil.program")
    program.k_used_symbols.clear()
    program.k_num_internal_syms = 0


class OpModel:
    def __init__(self, case: Case) -> None:
        self._case = case
        _reuse_symbols()
        with stage("convert"):
            module, _ = captured(case, "float32" if case.dtype == "float16" else None)
            self._model = self._own(convert(module, case.feeds, case.dtype))
            if case.quantized:
                self._model = self._own(_with_int8_weights(self._model))

    def _own(self, model: Any) -> Any:
        """coremltools would keep each model's temporary package until the process ends."""
        weakref.finalize(self, shutil.rmtree, model.package_path, ignore_errors=True)
        return model

    def run(self) -> list[np.ndarray]:
        return predict(self._model, self._case.feeds)

    def executed(self) -> Execution:
        return Execution("float32" if self._case.quantized else None)  # only the weights are int8
