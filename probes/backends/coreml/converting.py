"""Convert a whole torch model to a package, or name the modules that keep it from converting."""

from __future__ import annotations

import os
import re
import shutil
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import coremltools as ct
import numpy as np
import torch

from probes.backends.coreml import ops, stored_type
from probes.backends.coreml.workarounds import Workarounds, translations
from probes.backends.torch import sources, tracing
from probes.backends.torch.subject import Subject, module_path
from probes.models import calls
from probes.stages import Stopped, stage

PACKAGE = "model.mlpackage"
_HIGHEST_RANK = 5
#: The converter's graph passes remove these before it looks for translations.
_REWRITTEN = ("aten::copy_",)


def _untranslated(traced: Any) -> list[str]:
    """The converter stops at the first op that it lacks. Its registry tells the others."""
    known = translations()
    kinds = {kind for kind in tracing.kinds(traced) if not kind.startswith("prim::") and kind not in _REWRITTEN}
    names = {kind: kind.lower().rpartition("::")[2] for kind in kinds}
    return [kind for kind, name in names.items() if not any(key in known for key in (kind, name, name.strip("_")))]


def _too_deep(traced: Any) -> Iterator[tuple[str, str, str]]:
    graph = traced.inlined_graph
    for node in graph.nodes():
        types = [output.type() for output in node.outputs()]
        rank = max((kind.dim() or 0 for kind in types if isinstance(kind, torch.TensorType)), default=0)
        if rank > _HIGHEST_RANK:
            why = f"It makes a tensor of rank {rank}, and Core ML takes at most rank {_HIGHEST_RANK}."
            yield module_path(node.scopeName().rpartition("__module.")[2]), node.kind(), why


def _stopped_at(stop: Stopped, workarounds: Workarounds) -> Iterator[tuple[str, str, str]]:
    frames = [frame for frame, _ in traceback.walk_tb((stop.__cause__ or stop).__traceback__)]
    for node in [frame.f_locals.get("node") for frame in frames if frame.f_code.co_name == "convert_nodes"][-1:]:
        yield workarounds.module_of(node), f"aten::{getattr(node, 'kind', '')}", stop.message


def _obstacles(traced: Any, stop: Stopped, workarounds: Workarounds) -> dict[str, Any]:
    """A tensor above the highest rank is to blame only if the converter could not reshape it away."""
    lacking = tracing.places(traced, _untranslated(traced))
    deep = list(dict.fromkeys(_too_deep(traced))) if lacking or "rank" in stop.message.lower() else []
    blamed = deep if deep or lacking else list(_stopped_at(stop, workarounds))
    return {"message": stop.message, "lacking": lacking, "blamed": blamed}


def _identifier(name: str) -> str:
    return re.sub(r"^(?=\d)", "_", re.sub(r"\W", "_", name, flags=re.ASCII))


def _input_types(subject: Subject, feeds: Mapping[str, np.ndarray], limits: Mapping[str, int]) -> list[Any]:
    """Axes with one name share a range, which tells the converter that they are equal."""
    ranges: dict[tuple[str, int], Any] = {}

    def size(dim: Any, usual: int) -> Any:
        if dim not in limits:
            return usual
        return ranges.setdefault((dim, usual), ct.RangeDim(1, limits[dim], usual))

    return [
        ct.TensorType(
            name=_identifier(port.name),
            shape=[size(*pair) for pair in zip(port.dims or (), feeds[port.name].shape)] or [1],
            dtype=np.dtype(stored_type(feeds[port.name].dtype.kind)).type,
        )
        for port in subject.inputs
    ]


def save(model: Any, folder: str) -> str:
    """coremltools would keep its own copy until the process ends."""
    path = os.path.join(folder, PACKAGE)
    model.save(path)
    shutil.rmtree(model.package_path, ignore_errors=True)
    return path


def convert(
    source: dict[str, Any], call: str, folder: str, dtype: str, limits: Mapping[str, int], target: int = 0
) -> dict[str, Any]:
    """``limits`` has the greatest size of each axis that stays dynamic. The others get the sizes of ``call``.

    If it fails, gives the ``message``, the places of ops that are ``lacking``, and other places that are ``blamed``.
    """
    subject, workarounds = sources.load(source), Workarounds()
    with workarounds.unfused(subject.module):
        traced, examples = tracing.trace(subject, call)
    outputs = subject.output_names(examples)
    with workarounds.applied():
        try:
            with stage("convert"):
                model = ct.convert(
                    traced,
                    inputs=_input_types(subject, calls.load(call), limits),
                    outputs=[ct.TensorType(name=_identifier(name)) for name in outputs],
                    convert_to="mlprogram",
                    minimum_deployment_target=getattr(ct.target, f"iOS{target}") if target else ops.usual_target(),
                    compute_precision=workarounds.precision(dtype),
                    skip_model_load=True,
                )
                path = save(model, folder)
        except Stopped as stop:
            return _obstacles(traced, stop, workarounds)
    return {
        "format": "coreml",
        "path": path,
        "inputs": [port.name for port in subject.inputs],
        "outputs": outputs,
        "static": not limits,
        "workarounds": {what: list(places) for what, places in workarounds.used.items()},
    }
