"""From the MODEL argument to a description that a worker can load. Nothing is loaded here."""

import os
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from doctor import files
from doctor.file_types import what_it_is
from doctor.models import checkpoints
from matrix.errors import UsageError, suggestion
from probes.api.models import (
    HUB_FILES,
    ONNX,
    OPENVINO_IR,
    ExportedProgram,
    HubModel,
    ModelFile,
    ModelFunction,
    ModelSpec,
    ScriptedModel,
)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_NAMES = (".onnx", ".xml", ".pt2", ".pt", ".pth", ".py", ".bin", ".safetensors", ".ort", ".npz", ".json", ".txt")
_KINDS = (
    "A model is an .onnx, OpenVINO .xml, .pt2 or TorchScript file, file.py:function, or a Hugging Face id or folder."
)


class Untrusted(UsageError):
    """It can run code as it loads, and the user has not allowed that."""


class BrokenModel(UsageError):
    """The model is there, and cannot be opened."""


@contextmanager
def blaming_the_model() -> Iterator[None]:
    try:
        yield
    except Untrusted:
        raise
    except UsageError as error:
        raise BrokenModel(str(error)) from None


def function_named(text: str) -> tuple[str, str] | None:
    """The two parts of ``file.py:function`` or ``module:function``. Raises if the file is not there."""
    place, _, name = text.rpartition(":")
    if not name.isidentifier() or os.path.exists(text):
        return None
    is_file = place.lower().endswith(".py")
    if is_file and not os.path.isfile(place):
        raise missing(place)
    return (place, name) if is_file or all(part.isidentifier() for part in place.split(".")) else None


def is_module(model: object) -> bool:
    """Whoever holds a module has imported torch."""
    return isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ()))


def place_of(spec: ModelSpec) -> str:
    """The file or folder that it is read from, if there is one."""
    if isinstance(spec, ModelFile | ExportedProgram | ScriptedModel):
        return spec.path
    return spec.place if isinstance(spec, ModelFunction) else spec.name if isinstance(spec, HubModel) else ""


def missing(path: str) -> UsageError:
    folder, name = os.path.split(path)
    neighbours = os.listdir(folder or ".") if os.access(folder or ".", os.R_OK) and os.path.isdir(folder or ".") else []
    why = (
        "it is a link to nothing." if os.path.islink(path) else f"there is no such file. {suggestion(name, neighbours)}"
    )
    return UsageError(f"cannot read {path}: {why}".strip())


def _ensure_weights(folder: str) -> None:
    """A clone without Git LFS has pointers. Other formats beside the one that is loaded may stay so."""
    for pattern in ("*.safetensors", "*/*.safetensors"):
        for path in sorted(Path(folder).glob(pattern)):
            start = files.read_bytes(str(path), 64)
            # Such a file begins with its header's length, in 8 bytes.
            if b"\0" not in start[:8] and path.name.count(".") == 1:
                raise UsageError(f"{path} holds no weights: {what_it_is(start) or 'it is damaged'}.")


def _folder(path: str) -> ModelSpec:
    if any(os.path.isfile(os.path.join(path, name)) for name in HUB_FILES):
        _ensure_weights(path)
        return HubModel(path)
    inside = [name for name in sorted(os.listdir(path)) if name.lower().endswith((".onnx", ".xml", ".pt2"))]
    hint = f"Did you mean {os.path.join(path, inside[0])}?" if inside else _KINDS
    raise UsageError(f"{path} is a folder with no config.json or model_index.json. {hint}")


def _ensure_network(path: str, start: bytes) -> None:
    from xml.etree import ElementTree

    try:
        root = ElementTree.parse(path).getroot()
        why = "" if root.tag == "net" and root.find("layers") is not None else "it has no <net> with <layers>"
    except (ElementTree.ParseError, ValueError, LookupError):
        why = "it is cut off or damaged" if b"<net" in start else what_it_is(start) or "it is not XML"
    if why:
        raise UsageError(f"{path} is not an OpenVINO model: {why}.")


def ensure_trusted(path: str, trust: bool, what: str = "pickles") -> None:
    if not trust:
        raise Untrusted(f"{path} holds {what}, which can run any code. Add --trust if you trust where it came from.")


def _file(path: str, trust: bool) -> ModelSpec:
    start, extension = files.read_bytes(path, 1024), os.path.splitext(path)[1].lower()
    if checkpoints.is_torchscript(path):
        ensure_trusted(path, trust)
        return ScriptedModel(path)
    checkpoints.refuse_weights(path, start)
    if extension == ".onnx" or (start[:1] == b"\x08" and extension != ".xml"):
        return ModelFile(path, ONNX)
    if extension == ".xml":
        _ensure_network(path, start)
        return ModelFile(path, OPENVINO_IR)
    if extension == ".pt2":
        if not zipfile.is_zipfile(path):
            why = "it is cut off" if start[:2] == b"PK" else what_it_is(start) or "it is no archive"
            raise UsageError(f"{path} is not an exported program: {why}.")
        ensure_trusted(path, trust)
        return ExportedProgram(path)
    hint = f"Name the function that builds the model: {path}:function" if extension == ".py" else _KINDS
    sign = f": {what_it_is(start)}" if what_it_is(start) else ""
    raise UsageError(f"{path} is not a kind of model that optdoctor reads{sign}. {hint}")


def is_hub_id(model: str) -> bool:
    """By its form. It may end in ``@revision``."""
    return bool(_HUB_ID.fullmatch(model.partition("@")[0])) and not model.lower().endswith((*_FILE_NAMES, "@"))


def _locate(model: str, trust: bool) -> ModelSpec:
    path = os.path.expanduser(model)
    if function := function_named(path):
        return ModelFunction(*function)
    if os.path.isdir(path):
        return _folder(path)
    if os.path.exists(path):
        return _file(path, trust)
    name, _, revision = model.partition("@")
    if is_hub_id(model):
        if revision and os.path.isdir(name):
            raise UsageError(f"{name} is a folder, and only a model on the hub has revisions.")
        return HubModel(name, revision=revision)
    raise missing(path)


def resolve(model: str, trust: bool = False, task: str | None = None, component: str | None = None) -> ModelSpec:
    spec = _locate(model, trust)
    if isinstance(spec, HubModel):
        return replace(spec, task=task or "", component=component or "", trust=trust)
    if component:
        raise UsageError(f"--component is for Hugging Face models, and {model} is not one.")
    return spec


def with_example(spec: ModelSpec, inputs: str | None, shapes: Sequence[str] = (), preprocess: str = "") -> ModelSpec:
    """A TorchScript file learns from the user's inputs what it takes."""
    if not isinstance(spec, ScriptedModel):
        return spec
    stated = re.search(r"\bsize=(\d+)(?:[x,](\d+))?", preprocess)
    size = (int(stated[1]), int(stated[2] or stated[1])) if stated else ()
    return ScriptedModel(spec.path, os.path.expanduser(inputs or ""), tuple(shapes), size)
