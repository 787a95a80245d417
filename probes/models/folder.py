"""Open a folder that ``optimize`` wrote. This text is also the end of the folder's own script, after the runtime's."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, Callable

import numpy as np


def _as_taken(inputs: dict[str, Any], ports: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Each in the model's dtype. One value, such as a timestep, serves a whole batch."""
    names = [port["name"] for port in ports]
    if set(inputs) - set(names) or any(port["name"] not in inputs and not port["optional"] for port in ports):
        raise TypeError(f"the model takes {', '.join(names)}, and got {', '.join(inputs) or 'nothing'}")
    given = {port["name"]: port for port in ports if port["name"] in inputs}
    arrays = {name: np.asarray(inputs[name], port["dtype"]) for name, port in given.items()}
    for name, port in given.items():
        if arrays[name].dtype.kind in "iub" and not np.array_equal(arrays[name], inputs[name]):
            raise TypeError(f"the model takes {name} as {port['dtype']}, which does not hold these values")
        if port["dims"] == ["batch"] and arrays[name].size == 1:
            rows = [len(arrays[key]) for key in given if arrays[key].ndim > 1 and "batch" in (given[key]["dims"] or ())]
            arrays[name] = np.full(max(rows, default=1), arrays[name].item(), port["dtype"])
    return arrays


def open_folder(folder: str, open_runner: Callable[..., Any]) -> Callable[..., dict[str, np.ndarray]]:
    """Gives a function from arrays by name to arrays by name."""
    with open(os.path.join(folder, "manifest.json"), "rb") as file:
        manifest = json.loads(file.read())
    run = open_runner(os.path.join(folder, manifest["model"]), manifest["settings"], manifest["outputs"])
    return lambda **inputs: run(_as_taken(inputs, manifest["inputs"]))


def main(model: Callable[..., dict[str, np.ndarray]]) -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(f"usage: python {sys.argv[0]} INPUTS.npz [OUTPUTS.npz]")
    with np.load(sys.argv[1]) as inputs:
        outputs: dict[str, Any] = model(**inputs)
    for name, values in outputs.items():
        print(name, np.asarray(values).dtype, np.shape(values))
    if sys.argv[2:]:
        np.savez(sys.argv[2], **outputs)
