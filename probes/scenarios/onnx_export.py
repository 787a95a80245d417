"""Export a model with a LayerNorm to ONNX, then run the file. Export runs the model in its dtype."""

from __future__ import annotations

import inspect
import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Callable

import numpy as np
import torch

from probes.api.backend import Execution
from probes.api.errors import BackendError, stage
from probes.api.outcome import Cell, Outcome, Status
from probes.backends.torch import torchscript
from probes.backends.torch.expression import OneOp, tensors_of
from probes.case import Case
from probes.cell import judge
from probes.compare import difference
from probes.runtime import scratch
from probes.scenarios import EXPORTED


def _export(case: Case, device: str, dynamo: bool) -> str:
    path = os.path.join(scratch.folder(), "exported.onnx")
    has_routes = "dynamo" in inspect.signature(torch.onnx.export).parameters
    route = {"dynamo": dynamo} if has_routes or dynamo else {}
    try:
        with stage("convert"):
            tensors = tensors_of(case, device)
            torch.onnx.export(
                OneOp(case, tensors).eval(),
                (tensors["x"],),
                path,
                input_names=["x"],
                opset_version=18 if dynamo else 17,
                **route,
            )
    except BackendError as error:
        if not find_spec("onnx") and "onnx is not installed" in error.message:
            raise BackendError(Status.UNAVAILABLE, "convert", error.message) from error
        raise
    return path


def _run(path: str, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    engines: dict[str, Callable[[Any], Any]] = {
        "onnxruntime": lambda module: module.InferenceSession(path, providers=["CPUExecutionProvider"]),
        "onnx.reference": lambda module: module.ReferenceEvaluator(path),
    }
    for name, open_with in engines.items():
        try:
            module = import_module(name)
        except Exception:  # a broken runtime is not the exporter's fault
            continue
        with stage("run"):
            return list(open_with(module).run(None, feeds))
    raise BackendError(Status.UNVERIFIED, None, "exported, and not run: neither onnxruntime nor onnx imports")


def run(cell: Cell) -> Outcome:
    case = Case(EXPORTED, cell.dtype)
    outputs = _run(_export(case, cell.device, cell.variant == "dynamo" or not torchscript.can_trace()), case.feeds)
    return judge(cell, difference(outputs, case.expected), Execution(), case.tolerance)
