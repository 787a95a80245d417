"""Convert a whole torch model to Core ML, and run it where Core ML can."""

from __future__ import annotations

import os
import re
from importlib import import_module
from typing import Any

import coremltools as ct
import numpy as np

from probes.backends.coreml import devices, ops
from probes.backends.torch import sources, tracing
from probes.models import calls
from probes.outcome import UNVERIFIED
from probes.stages import Stopped, stage

#: The converter's graph passes remove these before it looks for translations.
_REWRITTEN = ("aten::copy_",)


def _untranslated(traced: Any) -> list[str]:
    """The converter stops at the first op that it lacks. Its registry tells the others."""
    registry = import_module("coremltools.converters.mil.frontend.torch.torch_op_registry")._TORCH_OPS_REGISTRY
    known = getattr(registry, "name_to_func_mapping", registry)
    kinds = {kind for kind in tracing.kinds(traced) if not kind.startswith("prim::") and kind not in _REWRITTEN}
    names = {kind: kind.lower().rpartition("::")[2] for kind in kinds}
    return [kind for kind, name in names.items() if not any(key in known for key in (kind, name, name.strip("_")))]


def convert(source: dict[str, Any], inputs: list[str], folder: str, dtype: str) -> dict[str, Any]:
    """The package has the sizes of the first call. If ops are lacking, gives their places as ``lacking``."""
    subject = sources.load(source)
    traced, examples = tracing.trace(subject, inputs[0])
    feeds = calls.load(inputs[0])
    names = {port.name: re.sub(r"\W", "_", port.name) for port in subject.inputs}
    try:
        with stage("convert"):
            model = ops.convert(traced, {stored: feeds[name] for name, stored in names.items()}, dtype)
            model.save(os.path.join(folder, "model.mlpackage"))
    except Stopped as stop:
        return {"message": stop.message, "lacking": tracing.places(traced, _untranslated(traced))}
    path = os.path.join(folder, "model.mlpackage")
    return {
        "format": "coreml",
        "path": path,
        "inputs": names,
        "outputs": subject.output_names(examples),
        "static": True,
    }


class Session:
    def __init__(self, source: dict[str, Any]) -> None:
        self._source = source
        with stage("load"):
            self._model = ct.models.MLModel(source["path"], compute_units=ct.ComputeUnit.CPU_ONLY)

    def run(self, feeds: dict[str, np.ndarray]) -> dict[str, Any]:
        results = ops.predict(self._model, {stored: feeds[name] for name, stored in self._source["inputs"].items()})
        return dict(zip(self._source["outputs"], results))

    def executed(self) -> dict[str, Any]:
        return {}


def open_model(source: dict[str, Any], device: str, dtype: str) -> Session:
    if not devices.CAN_PREDICT:
        raise Stopped(UNVERIFIED, None, devices.NOT_RUN)
    return Session(source)
