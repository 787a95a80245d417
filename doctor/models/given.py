"""Read --inputs, whatever its kind, into a file for each call."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence

import numpy as np

from doctor import files
from doctor.models.opened import Opened, ask, workspace
from doctor.models.source import is_function, missing
from matrix.errors import UsageError
from matrix.lab import Lab
from probes.models import calls


def spread(items: Sequence[str], most: int) -> list[str]:
    """At most so many, from all over the list, which may be sorted by class."""
    return list(items) if len(items) <= most else [items[number * len(items) // most] for number in range(most)]


def is_text(source: str) -> bool:
    path = os.path.expanduser(source)
    return os.path.isfile(path) and not (path.lower().endswith((".npz", ".npy")) or zipfile.is_zipfile(path))


def lines_of(source: str) -> list[str]:
    """Each text once."""
    text = files.read_text(source)
    if "\0" in text:
        raise UsageError(f"{source} is neither an .npz file nor text.")
    lines = list(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))
    if not lines:
        raise UsageError(f"{source} gives no inputs.")
    return lines


def read(path: str) -> dict[str, np.ndarray]:
    files.read_bytes(path, 1)
    try:
        call = calls.load(path)
        if all(isinstance(values, np.ndarray) for values in call.values()):
            return call
        why = "it holds other files"
    except Exception as error:  # zipfile, zlib and numpy each have kinds of their own
        pickled = "Object arrays" in str(error)
        why = "it holds Python objects, which are pickles" if pickled else "it is damaged, or another kind of file"
    raise UsageError(f"cannot read {path} as an .npz of arrays: {why}.")


def _preprocessor_place(model: Opened, source: str, wanted: str) -> str:
    """For an ONNX file from the hub, the tokenizer or image processor lies beside it or one folder up."""
    if model.source.get("kind") == "hub":
        return str(model.source["target"])
    folder = os.path.dirname(os.path.abspath(model.source.get("path", "")))
    places = [place for place in (folder, os.path.dirname(folder)) if os.path.isfile(os.path.join(place, wanted))]
    if "path" not in model.source or not places:
        raise UsageError(
            f"{source} needs the model's own preprocessing, and {model.name} has no {wanted}. "
            "Give the inputs as .npz files."
        )
    return places[0]


def _from_texts(lab: Lab, model: Opened, source: str, most: int, batch: int) -> list[str]:
    ids = next((port for port in model.inputs if port.name == "input_ids"), None)
    if ids is None:
        raise UsageError(
            f"{source} is taken as texts, and {model.name} has no input 'input_ids'. Give the inputs as .npz files."
        )
    rows, length = [dim if isinstance(dim, int) else None for dim in (*(ids.dims or ()), "", "")][:2]
    texts = spread(lines_of(source), max(most, 4 * (rows or batch)))
    component = model.source.get("component") or ""
    arguments = {
        "texts": texts[: len(texts) - len(texts) % (rows or 1)],
        "place": _preprocessor_place(model, source, "tokenizer_config.json"),
        "subfolder": component.replace("text_encoder", "tokenizer") if component.startswith("text_encoder") else "",
        "length": length,
        "batch": rows or batch,
    }
    return _preprocessed(lab, model, source, "from_texts", arguments)


def _preprocessed(lab: Lab, model: Opened, source: str, job: str, arguments: dict[str, object]) -> list[str]:
    trust = {} if job == "from_function" else {"trust": model.source.get("trust", False)}
    everything = {**arguments, **trust, "names": [port.name for port in model.inputs], "folder": workspace(lab)}
    return list(ask(lab, None, f"probes.models.data:{job}", everything, f"cannot use {source}"))


def files_of(lab: Lab, model: Opened, source: str, most: int, batch: int) -> dict[str, str]:
    """Each call's file, by what to call it in a message."""
    if is_function(source):
        paths = _preprocessed(lab, model, source, "from_function", {"target": source, "most": most})
    elif not os.path.exists(source):
        raise missing(source)
    elif os.path.isdir(source):
        inside = [
            entry.path
            for entry in sorted(os.scandir(source), key=lambda entry: entry.name)
            if entry.is_file() and entry.name[0] != "."
        ]
        if archives := [path for path in inside if path.lower().endswith(".npz")]:
            return {path: path for path in spread(archives, most)}
        if not any(port.name == "pixel_values" for port in model.inputs):
            raise UsageError(f"{source} holds no .npz file, and {model.name} has no input 'pixel_values' for images.")
        place = _preprocessor_place(model, source, "preprocessor_config.json")
        paths = _preprocessed(lab, model, source, "from_images", {"paths": inside, "place": place, "most": most})
    elif not is_text(source):
        return {source: source}
    else:
        paths = _from_texts(lab, model, source, most, batch)
    if not paths:
        raise UsageError(f"{source} gives no inputs.")
    return {f"item {number} of {source}": path for number, path in enumerate(paths)}
