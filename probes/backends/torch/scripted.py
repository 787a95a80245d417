"""Load a TorchScript file. It does not declare its inputs, so an example comes from the user's, or from its trace."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from probes.api.errors import refusal
from probes.api.models import ScriptedModel
from probes.backends.torch import torchscript
from probes.backends.torch.adapter import ModuleAdapter, float64_weights, from_example
from probes.runtime import npz, user_code

_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_USUAL_SHAPES = ((1, 3, 224, 224), (1, 1, 28, 28), (1, 3, 32, 32), (1, 16_000))
_ROWS = 2


def _by_name(call: Any, names: Sequence[str]) -> dict[str, Any]:
    if isinstance(call, Mapping) and set(names) <= set(call):
        return {name: call[name] for name in names}
    values = list(call.values()) if isinstance(call, Mapping) else call if isinstance(call, (tuple, list)) else [call]
    return dict(zip(names, values))


def _from_inputs(source: str, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    place, _, function = source.rpartition(":")
    if not os.path.exists(source):
        if function.isidentifier() and place:
            yield _by_name(user_code.call(place, function, lambda items: next(iter(items)))[0], names)
        return
    path = Path(source)
    for file in itertools.islice(sorted(path.rglob("[!.]*.np[yz]")) if path.is_dir() else [path], 1):
        if file.suffix.lower() == ".npz":
            yield _by_name(npz.load(str(file)), names)
        elif file.suffix.lower() == ".npy":  # a stack of items, one item, or a stack of calls
            values = np.load(file, mmap_mode="r")
            yield from (_by_name(np.array(one), names) for one in (values[:_ROWS], values[None], values[0]))


def _from_shapes(shapes: Sequence[str], names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Nothing says which of them are floats."""
    with suppress(ValueError):
        named = {text.rpartition("=")[0] or names[0]: text.rpartition("=")[2] for text in shapes}
        sizes = {
            name: [int(size) for size in text.lower().replace(",", "x").split("x")] for name, text in named.items()
        }
        for dtypes in itertools.product(("float32", "int64"), repeat=len(names)) if set(names) <= set(sizes) else ():
            yield {name: np.ones(sizes[name], dtype) for name, dtype in zip(names, dtypes)}


def _from_trace(module: Any, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A trace keeps the shapes of its example. A script has none, and nor has an old trace."""
    types = [value.type() for value in module.graph.inputs()][1:]
    if all(isinstance(one, torch.TensorType) and one.sizes() is not None for one in types):
        yield {name: torch.ones(one.sizes(), dtype=one.dtype()) for name, one in zip(names, types)}


def _for_items(names: Sequence[str], size: Sequence[int]) -> Iterator[dict[str, Any]]:
    """What texts, pictures or sound would become."""
    if all(name in _TOKEN_INPUTS for name in names):
        yield {name: np.full((_ROWS, 8), name != "token_type_ids", np.int64) for name in names}
    elif len(names) == 1:
        shapes = [(1, 3, *size), (1, 1, *size), (1, *size, 3)] if size else _USUAL_SHAPES
        yield from ({names[0]: np.ones(shape, np.float32)} for shape in shapes)


def _examples(model: ScriptedModel, module: Any, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    yield from _from_shapes(model.shapes, names)
    yield from _from_inputs(model.inputs, names) if model.inputs else ()
    yield from _from_trace(module, names)
    yield from _for_items(names, model.picture_size) if model.inputs else ()


def _as_tensor(value: Any) -> Any:
    tensor = torch.as_tensor(value) if isinstance(value, np.ndarray) else value
    return tensor.float() if torch.is_tensor(tensor) and tensor.is_floating_point() else tensor


def load(model: ScriptedModel) -> ModuleAdapter:
    with open(model.path, "rb") as file:
        module = torchscript.loader()(file, map_location="cpu", **_restoring_shapes()).eval()
    wide, module = float64_weights(module), module.float()
    arguments = module.forward.schema.arguments[1:]
    names, failures = [one.name for one in arguments if not one.has_default_value()], []
    for example in _examples(model, module, names):
        call = {name: _as_tensor(value) for name, value in example.items()}
        try:
            with torch.no_grad():
                module(**call)
        except (RuntimeError, torch.jit.Error) as error:
            failures.append(str(error).strip().splitlines()[-1])
        else:
            adapter = from_example(module, (), call)
            adapter.came_in_float64 = wide
            return adapter
    if failures:
        hint = " For pictures, give their size with --preprocess size=N." if len(failures) > 1 else ""
        raise refusal(f"it takes {', '.join(names)}, and does not run on these inputs: {failures[0]}{hint}")
    shapes = " ".join(f"--shape {name}=1x3x224x224" if name == names[0] else f"--shape {name}=..." for name in names)
    raise refusal(f"a TorchScript file does not say what size its inputs have. Give --inputs, or {shapes}")


def _restoring_shapes() -> dict[str, bool]:
    return {"_restore_shapes": True} if "_restore_shapes" in inspect.signature(torchscript.loader()).parameters else {}
