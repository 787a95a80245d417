"""The calls on which a model is tried: from --inputs, from its own example, or made up."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from doctor import files
from doctor.models import made_up
from doctor.models.opened import Opened, ask, workspace
from doctor.models.source import is_function, missing
from doctor.wording import count
from matrix.errors import UsageError, suggestion
from matrix.lab import Lab
from probes.models import calls
from probes.models.signature import Port
from probes.onnx_graph.types import NUMPY


class Calls(NamedTuple):
    #: An .npz file for each, which fits the model.
    paths: list[str]
    made_up: bool
    #: So many at the end are earlier ones again, with their dynamic axes at another size.
    resized: int
    #: What they are, for the report.
    note: str
    #: The same in a few words.
    origin: str = ""
    #: The calls that came of one prompt each, if they were recorded.
    groups: Sequence[Sequence[str]] = ()
    of_texts: bool = False
    #: What to call each of the user's own in a message.
    names: Sequence[str] = ()

    def is_resized(self, number: int) -> bool:
        return number >= len(self.paths) - self.resized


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


def _read(path: str) -> dict[str, np.ndarray]:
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


def _in_dtype(values: np.ndarray, port: Port) -> np.ndarray | None:
    """Floats are rounded to the model's precision, and integers change width if none loses its value."""
    wanted = (
        np.dtype("float32" if port.dtype == "bfloat16" else port.dtype) if port.dtype in (*NUMPY, "bfloat16") else None
    )
    if wanted is None or values.dtype == wanted:
        return values if wanted or port.dtype != "string" or values.dtype.kind in "US" else None
    if values.dtype.kind == wanted.kind == "f":
        return values.astype(wanted)
    whole = values.dtype.kind in "iub" and wanted.kind in "iub"
    return values.astype(wanted) if whole and np.array_equal(values.astype(wanted), values) else None


def fitted(call: Mapping[str, np.ndarray], ports: Sequence[Port], origin: str) -> dict[str, np.ndarray]:
    by_name = {port.name: port for port in ports}
    takes = "It takes: " + "; ".join(f"{port.name} {port.describe()}" for port in ports if not port.optional) + "."
    if unknown := [name for name in call if name not in by_name]:
        raise UsageError(
            f"{origin} has '{unknown[0]}', which is no input of the model. {suggestion(unknown[0], by_name, takes)}"
        )
    if lacking := [port.name for port in ports if port.name not in call and not port.optional]:
        raise UsageError(f"{origin} lacks the model's input '{lacking[0]}'. {takes}")
    result = {}
    for name, values in call.items():
        converted = _in_dtype(values, by_name[name])
        if converted is None or not made_up.fits(values.shape, by_name[name]):
            raise UsageError(
                f"{origin}: '{name}' is {values.dtype} {list(values.shape)}, "
                f"and the model takes {by_name[name].describe()}."
            )
        result[name] = converted
    return result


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


def _given(lab: Lab, model: Opened, source: str, most: int, batch: int) -> dict[str, str]:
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


def _sizes(call: Mapping[str, np.ndarray]) -> str:
    shown = [f"{name} {'x'.join(map(str, values.shape)) or 'scalar'}" for name, values in call.items()]
    return ", ".join(shown[:3]) + ", ..." * (len(shown) > 3)


def gather(
    lab: Lab,
    model: Opened,
    source: str | None,
    shapes: Sequence[str] = (),
    most: int = 4,
    batch: int = 2,
    name: str = "",
) -> Calls:
    """``name`` is what to call the source in messages, if not by its path."""
    pinned = made_up.parse_shapes(shapes, model.inputs)
    if source and pinned:
        raise UsageError("--shape sizes made-up inputs, so it cannot go with --inputs.")
    if odd := [port for port in model.inputs if port.dtype.endswith("_type") and not port.optional]:
        raise UsageError(
            f"{model.name} takes '{odd[0].name}' as a {odd[0].dtype.removesuffix('_type')}, "
            "and optdoctor feeds only tensors."
        )
    folder = workspace(lab)
    paths: list[str] = []

    def keep(call: Mapping[str, np.ndarray]) -> None:
        paths.append(os.path.join(folder, f"{len(paths)}.npz"))
        calls.save(paths[-1], call)

    invented = not source and (bool(pinned) or not model.example)
    names = []
    if source:
        for number, (origin, path) in enumerate(_given(lab, model, os.path.expanduser(source), most, batch).items()):
            origin = f"item {number} of {name}" if name else origin
            names.append(origin)
            keep(fitted(_read(path), model.inputs, origin))
    else:
        keep(made_up.make(model.inputs, pinned) if invented else calls.load(model.example))
    first = calls.load(paths[0])
    # Flags are tried both ways, at each size, so that both branches of an If are taken.
    flipped = {name: ~value for name, value in first.items() if invented and value.dtype == bool and value.size == 1}
    if flipped:
        keep({**first, **flipped})
    what = (
        f"{count(len(paths), 'call')} from {source}"
        if source
        else "made-up inputs"
        if invented
        else "the model's example inputs"
    )
    other = made_up.resized(first, model.inputs, pinned)
    if other:
        if flipped:
            keep({**other, **flipped})
        keep(other)
    return Calls(
        paths,
        invented,
        (1 + bool(flipped)) * bool(other),
        f"Tried on {what} ({_sizes(first)})" + (f", and resized ({_sizes(other)})." if other else "."),
        what,
        of_texts=bool(source and is_text(source)),
        names=names,
    )
