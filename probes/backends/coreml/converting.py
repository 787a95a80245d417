"""Convert a whole torch model to a package, or name the modules that keep it from converting."""

from __future__ import annotations

import os
import re
import shutil
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import coremltools as ct
import numpy as np
import torch

from probes.api.errors import BackendError, stage
from probes.api.faults import Fault
from probes.api.models import TensorSpec
from probes.api.recipes import Artifact, BuildRequest, conversion_error
from probes.backends.coreml import ops, stored_type
from probes.backends.coreml.workarounds import Workarounds, translations
from probes.backends.torch import export, loaders, torchscript, tracing
from probes.backends.torch.adapter import module_path
from probes.runtime import npz

FILE_NAME = "model.mlpackage"
_HIGHEST_RANK = 5
#: The converter's graph passes remove these before it looks for translations.
_REWRITTEN = ("aten::copy_",)


def _untranslated(traced: Any) -> list[str]:
    """The converter stops at the first op that it lacks. Its registry tells the others."""
    known = translations()
    kinds = {kind for kind in tracing.kinds(traced) if not kind.startswith("prim::") and kind not in _REWRITTEN}
    names = {kind: kind.lower().rpartition("::")[2] for kind in kinds}
    return [kind for kind, name in names.items() if not any(key in known for key in (kind, name, name.strip("_")))]


def _too_deep(traced: Any) -> Iterator[Fault]:
    graph = traced.inlined_graph
    for node in graph.nodes():
        types = [output.type() for output in node.outputs()]
        rank = max((kind.dim() or 0 for kind in types if isinstance(kind, torch.TensorType)), default=0)
        if rank > _HIGHEST_RANK:
            why = f"It makes a tensor of rank {rank}, and Core ML takes at most rank {_HIGHEST_RANK}."
            module = module_path(node.scopeName().rpartition("__module.")[2])
            yield Fault("conversion-fails", why, module=module, op=node.kind())


def _stopped_at(error: BackendError, workarounds: Workarounds) -> Iterator[Fault]:
    frames = [frame for frame, _ in traceback.walk_tb((error.__cause__ or error).__traceback__)]
    for node in [frame.f_locals.get("node") for frame in frames if frame.f_code.co_name == "convert_nodes"][-1:]:
        op = f"aten::{getattr(node, 'kind', '')}"
        yield Fault("conversion-fails", error.message, module=workarounds.module_of(node), op=op)


def _obstacles(traced: Any, error: BackendError, workarounds: Workarounds) -> BackendError:
    """A tensor above the highest rank is to blame only if the converter could not reshape it away."""
    lacking = tracing.places(traced, _untranslated(traced))
    deep = list(dict.fromkeys(_too_deep(traced))) if lacking or "rank" in error.message.lower() else []
    blamed = deep if deep or lacking else list(_stopped_at(error, workarounds))
    return conversion_error(error.message, lacking, blamed)


def _identifier(name: str) -> str:
    return re.sub(r"^(?=\d)", "_", re.sub(r"\W", "_", name, flags=re.ASCII))


def _input_types(inputs: Sequence[TensorSpec], feeds: Mapping[str, np.ndarray], limits: Mapping[str, int]) -> list[Any]:
    """Axes with one name share a range, which tells the converter that they are equal."""
    ranges: dict[tuple[str, int], Any] = {}

    def size(dim: Any, usual: int) -> Any:
        if dim not in limits:
            return usual
        return ranges.setdefault((dim, usual), ct.RangeDim(1, limits[dim], usual))

    return [
        ct.TensorType(
            name=_identifier(spec.name),
            shape=[size(*pair) for pair in zip(spec.dims or (), feeds[spec.name].shape)] or [1],
            dtype=np.dtype(stored_type(feeds[spec.name].dtype.kind)).type,
        )
        for spec in inputs
    ]


def save(model: Any, folder: str) -> str:
    """coremltools would keep its own copy until the process ends."""
    path = os.path.join(folder, FILE_NAME)
    model.save(path)
    shutil.rmtree(model.package_path, ignore_errors=True)
    return path


def convert(request: BuildRequest, dtype: str, limits: Mapping[str, int], target: int) -> Artifact:
    """``limits`` has the greatest size of each axis that stays dynamic. The others get the first example's sizes."""
    adapter, call, workarounds = loaders.load(request.model), request.examples[0], Workarounds()
    workarounds.note_unfused(adapter.module)
    examples, is_traced = adapter.tensors(npz.load(call)), torchscript.can_trace()
    graph = export.for_converter(adapter, request, is_traced)
    outputs = adapter.output_names(examples)
    with workarounds.applied():
        try:
            with stage("convert"):
                model = ct.convert(
                    graph,
                    inputs=_input_types(request.inputs, npz.load(call), limits),
                    outputs=[ct.TensorType(name=_identifier(name)) for name in outputs],
                    convert_to="mlprogram",
                    minimum_deployment_target=getattr(ct.target, f"iOS{target}") if target else ops.usual_target(),
                    compute_precision=workarounds.precision(dtype),
                    skip_model_load=True,
                )
                path = save(model, request.folder)
        except BackendError as error:
            raise (
                _obstacles(graph, error, workarounds) if is_traced else conversion_error(error.message, [])
            ) from error
    return Artifact(path, outputs, dtype, {what: list(places) for what, places in workarounds.used.items()})
