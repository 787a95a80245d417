"""``doctor.optimize``."""

from __future__ import annotations

import copy
import itertools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from doctor import files
from doctor.commands.check import MODEL_SECONDS
from doctor.models import source as sources
from doctor.models.live import LiveLab
from doctor.models.opened import workspace
from doctor.optimizing import samples
from doctor.optimizing.goal import Goal, gate_of
from doctor.optimizing.order import Order
from doctor.optimizing.whole import fulfil
from doctor.preflighting import live
from doctor.preflighting.shown import Result
from matrix.errors import UsageError
from matrix.lab import Settings
from matrix.selection import Filters


def _is_a(value: Any, module: str, name: str) -> bool:
    """Without importing the library: if nobody has, the value is none of its objects."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_one_call(inputs: Any) -> bool:
    return isinstance(inputs, Mapping | tuple) or hasattr(inputs, "shape")


def _items(inputs: Any) -> list[Any]:
    if _is_one_call(inputs):
        return [inputs]
    if not isinstance(inputs, Iterable):
        raise UsageError(f"inputs must be a path, one call or an iterable of calls, not a {type(inputs).__name__}.")
    if not (items := list(itertools.islice(inputs, samples.MOST))):
        raise UsageError("inputs is empty.")
    return items


def _as_file(lab: LiveLab, model: Any) -> str:
    folder = workspace(lab)
    if _is_a(model, "onnx", "ModelProto"):
        sys.modules["onnx"].save(model, os.path.join(folder, "model.onnx"))
        return os.path.join(folder, "model.onnx")
    if _is_a(model, "openvino", "Model"):
        sys.modules["openvino"].save_model(model, os.path.join(folder, "model.xml"), compress_to_fp16=False)
        return os.path.join(folder, "model.xml")
    raise UsageError(f"a model is a torch module, an ONNX or OpenVINO model, or a path, not a {type(model).__name__}.")


def _parts(item: Any) -> dict[Any, Any]:
    return (
        dict(item) if isinstance(item, Mapping) else dict(enumerate(item if isinstance(item, tuple | list) else [item]))
    )


def _tensors_only(items: list[Any]) -> list[Any]:
    """A module's other arguments become constants, so every call must have the first one's."""
    plain = (bool, int, float, str, type(None))
    constants = {key: value for key, value in _parts(items[0]).items() if isinstance(value, plain)}
    found = []
    for number, item in enumerate(items if constants else ()):
        parts = _parts(item)
        if any(parts.pop(key, ...) != value for key, value in constants.items()):
            raise UsageError(f"item {number} of the inputs differs from the first in an argument that is no tensor.")
        found.append(parts if isinstance(item, Mapping) else tuple(parts.values()))
    return found or items


def _of_module(lab: LiveLab, model: Any, items: list[Any]) -> sources.Source:
    if not items or isinstance(items[0], str):
        raise UsageError("a torch module needs inputs as tensors: one call, or an iterable of calls.")
    # Only leaves can be copied, and weight_norm keeps a computed weight on its module.
    held = [*(value for module in model.modules() for value in vars(module).values()), *_parts(items[0]).values()]
    leaves = {id(value): value.detach().clone() for value in held if _is_a(value, "torch", "Tensor")}
    try:
        own, example = copy.deepcopy((model, items[0]), leaves)
    except Exception as error:
        raise UsageError(f"the model is worked on as a copy, and cannot be copied: {error}") from error
    return {"format": "torch", "kind": "factory", "target": lab.share("model", lambda: (own, example))}


def _of_items(lab: LiveLab, items: list[Any], for_module: bool) -> str:
    items = _tensors_only(items) if for_module else items
    if not all(isinstance(item, str) for item in items):
        return lab.share("inputs", lambda: items)
    path = os.path.join(workspace(lab), "texts.txt")
    files.write_text(path, "\n".join(" ".join(text.splitlines()) for text in items))
    return path


def _several(names: Any) -> Sequence[Any]:
    return [] if names is None else names if isinstance(names, list | tuple) else [names]


def optimize(
    model: Any,
    inputs: Any = None,
    output: str | os.PathLike[str] | None = None,
    *,
    goal: str = "speed",
    fidelity: str | float | None = None,
    backend: Any = None,
    device: Any = None,
    dtype: Any = None,
    bits: float | None = None,
    target: str | None = None,
    task: str | None = None,
    component: str | None = None,
    logits: str | Sequence[str] | None = None,
    trust: bool = False,
    native: bool = False,
    dry_run: bool = False,
    timeout: float = MODEL_SECONDS,
    progress: bool = True,
) -> Result:
    """Build, verify and time the paths for a model, and write the best to the folder ``output``.

    ``model`` is a torch module, an ONNX or OpenVINO model, or what ``doctor optimize`` takes. It is not changed.
    ``inputs`` is what ``--inputs`` takes, one call (a tensor, a tuple or a mapping), or an iterable of calls or texts.
    The other arguments are the command's flags. Bad input raises ``UsageError``.
    If no path passes, nothing is written, and the report's ``ok`` is false.
    """
    gate_of(fidelity)
    if goal not in ("speed", "size"):
        raise UsageError(f"the goal is 'speed' or 'size', not {goal!r}.")
    if output is None and not dry_run:
        raise UsageError("name the folder for the result: output=DIR.")
    by_path = isinstance(inputs, str | os.PathLike)
    items = [] if by_path or inputs is None else _items(inputs)
    with LiveLab(Settings(timeout=timeout)) as lab:
        named, is_module = isinstance(model, str | os.PathLike), live.is_module(model)
        if is_module:
            source = _of_module(lab, model, items)
        else:
            source = sources.resolve(os.fspath(model) if named else _as_file(lab, model), trust, task, component)
        is_example = inputs is None or (is_module and _is_one_call(inputs))
        order = Order(
            os.fspath(model) if named else type(model).__name__,
            source,
            os.fspath(output or os.path.join(workspace(lab), "unused")),
            None if is_example else os.fspath(inputs) if by_path else _of_items(lab, items, is_module),
            Goal(goal, fidelity, bits, target, native, dry_run),
            Filters(*map(_several, (backend, device, dtype))).checked(lab.catalog),
            logits=_several(logits),
            inputs_name="" if by_path else "the inputs",
        )
        return Result(**vars(fulfil(lab, order, sys.stderr if progress else None)))
