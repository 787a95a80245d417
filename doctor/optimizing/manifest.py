"""The manifest of a folder that ``optimize`` wrote: read it, and tell it from other people's files."""

from __future__ import annotations

import json
import os
from pathlib import PureWindowsPath
from typing import Any

from doctor import files
from matrix.errors import UsageError
from probes.backends import BACKENDS

NAME = "manifest.json"
KIND = "optdoctor-model"
SCHEMA = 1
Manifest = dict[str, Any]
_FIELDS = {"model": str, "runtime": str, "settings": dict, "inputs": list, "outputs": list, "path": dict}


def _parsed(folder: str) -> Manifest | None:
    try:
        found = json.loads(files.read_text(os.path.join(folder, NAME)))
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) and found.get("kind") == KIND else None


def is_result(folder: str) -> bool:
    return _parsed(folder) is not None


def _stays_inside(name: object) -> bool:
    return isinstance(name, str) and not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts


def read(folder: str) -> Manifest:
    """A pipeline's has ``components`` in place of a model."""
    manifest, refusal = _parsed(folder), f"{folder} is not a whole result of `doctor optimize`"
    if manifest is None:
        there = os.path.exists(os.path.join(folder, NAME))
        why = f"its {NAME} is damaged, or another program's" if there else f"it has no {NAME}"
        raise UsageError(f"{refusal}: {why if os.path.isdir(folder) else 'there is no such folder'}.")
    if manifest.get("schema") != SCHEMA:
        raise UsageError(f"{folder} has schema {manifest.get('schema')}, and this optdoctor reads schema {SCHEMA}.")
    fields = {"files": list, **({"components": list} if "components" in manifest else _FIELDS)}
    if damaged := [name for name, kind in fields.items() if not isinstance(manifest.get(name), kind)]:
        raise UsageError(f"{refusal}: its {NAME} lacks '{damaged[0]}'.")
    names = [*manifest["files"], *manifest.get("components", [manifest.get("model")])]
    if not all(map(_stays_inside, names)) or manifest.get("runtime", "torch") not in BACKENDS:
        raise UsageError(f"{refusal}: its {NAME} names a file outside it, or an unknown runtime.")
    return manifest


def ensure_whole(folder: str, manifest: Manifest) -> None:
    if lost := [name for name in manifest["files"] if not os.path.exists(os.path.join(folder, name))]:
        raise UsageError(f"{folder} lacks {lost[0]}. Copy the whole folder.")


def contents(folder: str) -> list[str]:
    """Every file and link in it, as manifests spell them."""
    return sorted(
        os.path.relpath(os.path.join(root, name), folder).replace(os.sep, "/")
        for root, folders, names in os.walk(folder)
        for name in (*names, *(name for name in folders if os.path.islink(os.path.join(root, name))))
    )
