"""Export a model to ONNX, by the quick route and then by the other."""

from __future__ import annotations

import inspect
import os
import re
from importlib import import_module
from typing import Any

import torch

from probes.backends import BACKENDS, loading
from probes.backends.torch import sources, tracing
from probes.backends.torch.subject import Subject
from probes.models import calls
from probes.stages import Stopped, stage

_OPSET = 17


def dynamic_shapes(subject: Subject) -> dict[str, Any]:
    """The keyword with which ``torch.export`` keeps the dynamic axes, if there are any."""
    dynamic = tuple(dict.fromkeys(port.dynamic_axes, torch.export.Dim.AUTO) for port in subject.inputs)
    return {"dynamic_shapes": (dynamic,)} if any(dynamic) else {}


def _export(subject: Subject, examples: tuple[torch.Tensor, ...], path: str, dynamo: bool) -> None:
    axes = {port.name: port.dynamic_axes for port in subject.inputs}
    options = dynamic_shapes(subject) if dynamo else {"dynamic_axes": axes, "opset_version": _OPSET}
    if "dynamo" in inspect.signature(torch.onnx.export).parameters or dynamo:
        options["dynamo"] = dynamo
    with torch.no_grad():
        torch.onnx.export(
            subject.module,
            examples,
            path,
            input_names=list(axes),
            output_names=subject.output_names(examples),
            **options,
        )


def _lacking(subject: Subject, call: str, message: str) -> list[tuple[str, str]]:
    """The exporter names one op. Its registry has a function for each of the others that it knows."""
    named = re.findall(r"operator '?(\w+::\w+)", message)
    try:
        traced, _ = tracing.trace(subject, call)
    except Stopped:
        return []
    for module in ("torch.onnx._internal.torchscript_exporter.registration", "torch.onnx._internal.registration"):
        try:
            registry = import_module(module).registry
        except (ImportError, AttributeError):
            continue
        # In-place ops, and those that only build lists, are rewritten before the look-up.
        plain = [
            kind
            for kind in tracing.kinds(traced)
            if kind.startswith("aten::") and not kind.endswith("_") and kind[6].islower()
        ]
        named += [kind for kind in plain if named and not registry.is_registered_op(kind, _OPSET)]
        break
    return tracing.places(traced, named)


def convert(source: dict[str, Any], inputs: list[str], folder: str, dynamo: bool = False) -> dict[str, Any]:
    """dynamo freezes an axis of size 1, so it gets the last call, which is the larger."""
    subject = sources.load(source)
    call = max(inputs, key=os.path.getsize) if dynamo else inputs[0]
    path = os.path.join(folder, "model.onnx")
    try:
        with stage("convert"):
            _export(subject, subject.tensors(calls.load(call)), path, dynamo)
    except Stopped as stop:
        return {"message": stop.message, "lacking": [] if dynamo else _lacking(subject, call, stop.message)}
    return {"format": "onnx", "path": path}


def convert_directly(to: str, **arguments: Any) -> Any:
    """With another backend's own converter, in this worker, where the model is loaded already."""
    loading.require(to, "this conversion")
    return BACKENDS[to].part("models").convert(**arguments)
