"""The manifest of a folder that ``optimize`` wrote: read it, and tell it from other people's files."""

import json
import os
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from doctor import files
from matrix.errors import UsageError
from probes.api.models import HUB_FILES, Format, ModelFile, RunnerConfig, Target, TensorSpec
from probes.api.tasks import Processing
from probes.backends import BACKENDS
from probes.runtime.standalone import settings_here

NAME = "manifest.json"
KIND = "optdoctor-model"
SCHEMA = 1
_STORED = Format("stored")
_FIELDS = {"model": str, "runtime": str, "settings": dict, "inputs": list, "outputs": list, "path": dict}


class StoredModel(NamedTuple):
    """The model in a result folder, and what it was held to."""

    config: RunnerConfig
    inputs: tuple[TensorSpec, ...]
    target: Target
    variant: str
    logits: tuple[str, ...]
    gate_db: float | None
    #: What it gave on the samples in the folder, if it has any: the dB, and the share of its integers that was equal.
    samples_db: float | None
    samples_equal: float | None
    #: By dynamic axis: the largest size that it takes.
    limits: dict[str, int]
    #: None for a folder that takes no items.
    processing: Processing | None
    #: How much of the metric it was allowed to lose, and that metric if it was the user's own.
    max_drop: float | None
    metric: str | None


class Manifest(NamedTuple):
    """A folder holds one model, or a folder for each component of a pipeline."""

    files: list[str]
    components: list[str]
    model: StoredModel | None
    #: Its components were verified together, and it has all else that the pipeline needs.
    makes_pictures: bool = False


def _parsed(folder: str) -> dict[str, Any] | None:
    try:
        found = json.loads(files.read_bytes(os.path.join(folder, NAME)))
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) and found.get("kind") == KIND else None


def is_result(folder: str) -> bool:
    return _parsed(folder) is not None


def is_meant_as_result(folder: str) -> bool:
    """Even if its manifest is damaged. A hub model's folder may hold a manifest of its own."""
    present = {name for name in (NAME, *HUB_FILES) if os.path.isfile(os.path.join(folder, name))}
    return present == {NAME} or (NAME in present and is_result(folder))


def _stays_inside(name: object) -> bool:
    return isinstance(name, str) and not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts


def _processing(folder: str, fields: dict[str, Any]) -> Processing:
    stored = fields["processing"]
    settings = dict(stored["encoding"]), dict(stored["decoding"])
    if stored["encoding"]["input"] not in [spec["name"] for spec in fields["inputs"]]:
        raise KeyError("input")
    return Processing(stored["task"], stored["reads"], *settings, folder, (), fields.get("cannot_predict", ""))


def _stored_model(folder: str, fields: dict[str, Any]) -> StoredModel:
    file, path = ModelFile(os.path.join(folder, fields["model"]), _STORED), fields["path"]
    inputs = [TensorSpec(**spec) for spec in fields["inputs"]]
    inputs = [spec._replace(dtype="string") if spec.dtype == "object" else spec for spec in inputs]
    config = RunnerConfig(fields["runtime"], file, settings_here(fields["settings"]), tuple(fields["outputs"]))
    return StoredModel(
        config._replace(generation=fields.get("generation")),
        tuple(spec._replace(dims=None if spec.dims is None else tuple(spec.dims)) for spec in inputs),
        Target(BACKENDS[path["backend"]].name, str(path["device"]), str(path["dtype"])),
        str(path.get("id", "")).partition("#")[2],
        tuple(fields.get("logits", ())),
        fields.get("goal", {}).get("snr_db"),
        fields.get("measurements", {}).get("samples_snr_db"),
        fields.get("measurements", {}).get("samples_equal"),
        dict(fields.get("limits", {})),
        _processing(folder, fields) if "processing" in fields else None,
        fields.get("goal", {}).get("max_drop"),
        fields.get("goal", {}).get("metric"),
    )


def read(folder: str) -> Manifest:
    fields, refusal = _parsed(folder), f"{folder} is not a whole result of `doctor optimize`"
    if fields is None:
        there = os.path.exists(os.path.join(folder, NAME))
        why = f"its {NAME} is damaged, or another program's" if there else f"it has no {NAME}"
        raise UsageError(f"{refusal}: {why if os.path.isdir(folder) else 'there is no such folder'}.")
    if fields.get("schema") != SCHEMA:
        raise UsageError(f"{folder} has schema {fields.get('schema')}, and this optdoctor reads schema {SCHEMA}.")
    is_pipeline = "components" in fields
    expected = {"files": list, **({"components": list} if is_pipeline else _FIELDS)}
    if damaged := [name for name, kind in expected.items() if not isinstance(fields.get(name), kind)]:
        raise UsageError(f"{refusal}: its {NAME} lacks '{damaged[0]}'.")
    names = [*fields["files"], *(fields["components"] if is_pipeline else [fields["model"]])]
    names += [] if is_pipeline else fields["settings"].get("custom_ops", ())
    if not all(map(_stays_inside, names)) or not (is_pipeline or fields["runtime"] in BACKENDS):
        raise UsageError(f"{refusal}: its {NAME} names a file outside it, or an unknown runtime.")
    try:
        model = None if is_pipeline else _stored_model(folder, fields)
        return Manifest(fields["files"], fields.get("components", []), model, "pipeline" in fields)
    except (KeyError, TypeError, AttributeError):
        raise UsageError(f"{refusal}: its manifest is damaged.") from None


def ensure_whole(folder: str, manifest: Manifest) -> None:
    if lost := [name for name in manifest.files if not os.path.exists(os.path.join(folder, name))]:
        raise UsageError(f"{folder} lacks {lost[0]}. Copy the whole folder.")


def whole_model(folder: str) -> StoredModel:
    """Of a folder that holds one model, and all its files."""
    manifest = read(folder)
    if manifest.model is None:
        raise UsageError(f"{folder} holds a pipeline. Load one of its folders: {', '.join(manifest.components)}.")
    ensure_whole(folder, manifest)
    return manifest.model


def contents(folder: str) -> list[str]:
    """Every file and link in it, as manifests spell them."""
    return sorted(
        os.path.relpath(os.path.join(root, name), folder).replace(os.sep, "/")
        for root, folders, names in os.walk(folder)
        for name in (*names, *(name for name in folders if os.path.islink(os.path.join(root, name))))
    )
