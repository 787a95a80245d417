"""Export a model to ONNX, by tracing it, by scripting it, or by dynamo."""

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
from probes.backends.torch import loaders, torchscript, tracing
from probes.backends.torch.adapter import FlatModule, ModuleAdapter
from probes.backends.torch.recipes import repeats_for_export
from probes.runtime import npz


def dynamic_shapes(inputs: Sequence[TensorSpec]) -> dict[str, Any]:
    """The keyword with which ``torch.export`` keeps the dynamic axes, if there are any."""
    dynamic = tuple(dict.fromkeys(spec.dynamic_axes, torch.export.Dim.AUTO) for spec in inputs)
    return {"dynamic_shapes": (dynamic,)} if any(dynamic) else {}


def _lacking(adapter: ModuleAdapter, call: str, message: str, opset: int) -> list[tuple[str, str]]:
    """The exporter names one op. Its registry has a function for each of the others that it knows."""
    named = re.findall(r"operator '?(\w+::\w+)", message)
    try:
        traced = tracing.trace(adapter, call)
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


def example_for_export(
    adapter: ModuleAdapter, request: BuildRequest, device: str = "cpu", dtype: str = "float32"
) -> tuple[torch.Tensor, ...]:
    """The typical call, with no dynamic axis of size 1."""
    tensors = adapter.tensors(npz.load(request.examples[0]), device, dtype)
    return tuple(one.repeat(repeats_for_export(spec, one.shape)) for spec, one in zip(request.inputs, tensors))


def for_converter(adapter: ModuleAdapter, request: BuildRequest, is_traced: bool) -> Any:
    """A trace, or an exported program."""
    if is_traced:
        return tracing.trace(adapter, request.examples[0])
    with stage("convert"), torch.no_grad(), tracing.unfused_attention():
        examples = example_for_export(adapter, request)
        return torch.export.export(adapter.module, examples, **dynamic_shapes(request.inputs)).run_decompositions({})


def _export(module: Any, examples: Sequence[torch.Tensor], request: BuildRequest, **options: Any) -> Artifact:
    adapter, path = loaders.load(request.model), os.path.join(request.folder, "model.onnx")
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        options.setdefault("dynamo", False)
    outputs = adapter.output_names([example.clone() for example in examples])
    torch.onnx.export(module, examples, path, input_names=adapter.module.names, output_names=outputs, **options)
    return Artifact(path, outputs)


def _by_torchscript(module: FlatModule, request: BuildRequest, opset: int) -> Artifact:
    """The exporter's own tracer does not enter a TorchScript module, and ``torch.jit.trace`` does."""
    examples = loaders.load(request.model).tensors(npz.load(request.examples[0]))
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        module = torchscript.trace(module, [example.clone() for example in examples])
    axes = {spec.name: spec.dynamic_axes for spec in request.inputs}
    return _export(module, examples, request, dynamic_axes=axes, opset_version=opset)


def by_tracing(request: BuildRequest, opset: int) -> Artifact:
    if not torchscript.can_trace():
        raise torchscript.absence()
    adapter = loaders.load(request.model)
    try:
        with stage("convert"), torch.no_grad(), tracing.unfused_attention():
            return _by_torchscript(adapter.module, request, opset)
    except BackendError as error:
        raise conversion_error(error.message, _lacking(adapter, request.examples[0], error.message, opset)) from error


def by_scripting(request: BuildRequest, opset: int) -> Artifact:
    if not torchscript.is_offered():
        raise torchscript.absence()
    flat = loaders.load(request.model).module
    with stage("convert"), torch.no_grad(), tracing.unfused_attention():
        return _by_torchscript(FlatModule(torch.jit.script(flat.model), flat.names, flat.call), request, opset)


def by_dynamo(request: BuildRequest) -> Artifact:
    adapter = loaders.load(request.model)
    with stage("convert"), torch.no_grad(), tracing.unfused_attention():
        examples = example_for_export(adapter, request)
        return _export(adapter.module, examples, request, dynamo=True, **dynamic_shapes(request.inputs))
