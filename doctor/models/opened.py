"""A model whose inputs and precision are known."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from doctor.findings.evidence import pip
from doctor.models.source import Source
from doctor.wording import gist
from matrix.errors import UsageError
from matrix.jobs import Request
from matrix.lab import Lab
from probes.backends import BACKENDS
from probes.models.signature import Port
from probes.outcome import ERROR, UNSUPPORTED

if TYPE_CHECKING:
    from doctor.graphs.model import OnnxModel

_OPTIONAL_PACKAGES = {
    "transformers": "transformers",
    "diffusers": "diffusers",
    "huggingface_hub": "transformers",
    "PIL": "pillow",
}


class Opened(NamedTuple):
    name: str
    source: Source
    inputs: Sequence[Port]
    dtype: str
    graph: OnnxModel | None = None
    #: An .npz file with the call that came with the model.
    example: str = ""


class CannotRun(Exception):
    """The file is a model, and the only library that could read it does not."""


def workspace(lab: Lab) -> str:
    return tempfile.mkdtemp(dir=lab.folder)


def ask(lab: Lab, backend: str | None, job: str, arguments: dict[str, Any], failure: str) -> Any:
    """Run a job whose failure is the input's fault. With no backend, any worker will do."""
    backend = backend or next((name for name in BACKENDS if lab.stack.has(name)), "torch")
    if not lab.stack.has(backend):
        command = pip(lab.environment, f"install {BACKENDS[backend].distributions[0]}")
        raise UsageError(f"{failure}: that needs {BACKENDS[backend].title}. Add it with: {command}")
    (reply,) = lab.submit([Request(backend, job, arguments)], "Reading")
    if reply.status == ERROR:
        raise RuntimeError(reply.message)
    for module, package in _OPTIONAL_PACKAGES.items():
        if f"No module named '{module}'" in reply.message:
            raise UsageError(
                f"{failure}: that needs {package}. Add it with: {pip(lab.environment, f'install {package}')}"
            )
    if reply.status == UNSUPPORTED and reply.stage == "convert":
        raise CannotRun(reply.message)
    if reply.status:
        raise UsageError(f"{failure}: {gist(reply.message, 400)}")
    return reply.value


def _with_tables(graph: OnnxModel) -> list[Port]:
    """An input that indexes a table, perhaps after a change of shape or type, must stay below its size."""
    rows = {tensor.name: tensor.dims for tensor in graph.proto.graph.initializer if prod(tensor.dims)}
    origins = {port.name: port.name for port in graph.inputs if "int" in port.dtype}
    below: dict[str, int] = {}
    for node in graph.nodes.values() if origins else ():
        if (
            node.op_type in ("Reshape", "Cast", "Squeeze", "Unsqueeze", "Identity", "Flatten")
            and node.input[:1]
            and node.input[0] in origins
        ):
            origins.update(dict.fromkeys(node.output, origins[node.input[0]]))
        elif node.op_type == "Gather" and len(node.input) == 2 and node.input[1] in origins and rows.get(node.input[0]):
            dims, name = rows[node.input[0]], origins[node.input[1]]
            size = dims[next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0) % len(dims)]
            below[name] = min(below.get(name, size), size)
    return [port._replace(below=below.get(port.name)) for port in graph.inputs]


def open_onnx(path: str) -> Opened:
    from doctor.graphs.model import OnnxModel

    graph = OnnxModel(path)
    return Opened(path, {"format": "onnx", "path": path}, _with_tables(graph), graph.dtype, graph)


def networks(lab: Lab, name: str, source: Source) -> list[str]:
    """The names of a pipeline's networks. Any other model has none."""
    if source.get("kind") != "hub":
        return []
    return list(ask(lab, "torch", "probes.backends.torch.hub:components", {"source": source}, f"cannot load {name}"))


def parts(lab: Lab, name: str, source: Source) -> dict[str, Source]:
    """A pipeline's networks by name. Any other model is one part, with no name."""
    found = [] if source.get("component") else networks(lab, name, source)
    return {component: {**source, "component": component} for component in found} or {"": source}


def open_model(lab: Lab, name: str, source: Source) -> Opened:
    if source["format"] == "onnx":
        return open_onnx(source["path"])
    example = os.path.join(workspace(lab), "example.npz")
    jobs: dict[str, tuple[str, dict[str, Any]]] = {
        "torch": ("probes.backends.torch.sources:describe", {"source": source, "example": example}),
        "openvino": ("probes.backends.openvino.models:describe", {"source": source}),
    }
    found = ask(lab, source["format"], *jobs[source["format"]], f"cannot load {name}")
    return Opened(
        name,
        source,
        [Port(*port) for port in found["inputs"]],
        found["dtype"],
        example=example if found.get("has_example") else "",
    )
