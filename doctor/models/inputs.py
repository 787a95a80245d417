"""The calls on which a model is tried: from --inputs, from its own example, or made up."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from doctor.models import given, made_up
from doctor.models.opened import Opened, workspace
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


def _in_dtype(values: np.ndarray, port: Port) -> np.ndarray | None:
    """Floats are rounded to the model's precision, and integers change width if none loses its value."""
    wanted = (
        np.dtype("float32" if port.dtype == "bfloat16" else port.dtype) if port.dtype in (*NUMPY, "bfloat16") else None
    )
    if wanted is None or values.dtype == wanted:
        return values if wanted or port.dtype != "string" or values.dtype.kind in "US" else None
    if values.dtype.kind == wanted.kind == "f":
        with np.errstate(over="ignore"):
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
        for number, (origin, path) in enumerate(
            given.files_of(lab, model, os.path.expanduser(source), most, batch).items()
        ):
            origin = f"item {number} of {name}" if name else origin
            names.append(origin)
            keep(fitted(given.read(path), model.inputs, origin))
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
        of_texts=bool(source and given.is_text(source)),
        names=names,
    )
