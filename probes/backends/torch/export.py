"""Export a model to ONNX, by the quick route and then by the other."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch

from probes.api.errors import BackendError, stage
from probes.api.models import TensorSpec
from probes.api.recipes import Artifact, BuildRequest, conversion_error
from probes.backends.torch import loaders, tracing
from probes.backends.torch.adapter import ModuleAdapter
from probes.runtime import npz


def dynamic_shapes(inputs: Sequence[TensorSpec]) -> dict[str, Any]:
    """The keyword with which ``torch.export`` keeps the dynamic axes, if there are any."""
    dynamic = tuple(dict.fromkeys(spec.dynamic_axes, torch.export.Dim.AUTO) for spec in inputs)
    return {"dynamic_shapes": (dynamic,)} if any(dynamic) else {}


def _lacking(adapter: ModuleAdapter, call: str, message: str, opset: int) -> list[tuple[str, str]]:
    """The exporter names one op. Its registry has a function for each of the others that it knows."""
    named = re.findall(r"operator '?(\w+::\w+)", message)
    try:
        traced, _ = tracing.trace(adapter, call)
    except BackendError:
        return []
    for module in ("torch.onnx._internal.torchscript_exporter.registration", "torch.onnx._internal.registration"):
        try:
            registry = import_module(module).registry
        except (ImportError, AttributeError):
            continue
        # In-place ops, and those that only build lists, are rewritten before the look-up.
        plain = [kind for kind in tracing.kinds(traced) if re.fullmatch(r"aten::[a-z].*(?<!_)", kind)]
        named += [kind for kind in plain if named and not registry.is_registered_op(kind, opset)]
        break
    return tracing.places(traced, named)


def to_onnx(request: BuildRequest, dynamo: bool, opset: int) -> Artifact:
    """dynamo freezes an axis of size 1, so it gets the largest example."""
    adapter, path = loaders.load(request.model), os.path.join(request.folder, "model.onnx")
    call = max(request.examples, key=os.path.getsize) if dynamo else request.examples[0]
    axes = {spec.name: spec.dynamic_axes for spec in request.inputs}
    try:
        with stage("convert"), torch.no_grad():
            options = dynamic_shapes(request.inputs) if dynamo else {"dynamic_axes": axes, "opset_version": opset}
            if dynamo or "dynamo" in inspect.signature(torch.onnx.export).parameters:
                options["dynamo"] = dynamo
            examples = adapter.tensors(npz.load(call))
            outputs = adapter.output_names(examples)
            torch.onnx.export(adapter.module, examples, path, input_names=list(axes), output_names=outputs, **options)
    except BackendError as error:
        raise conversion_error(
            error.message, [] if dynamo else _lacking(adapter, call, error.message, opset)
        ) from error
    return Artifact(path, outputs)
