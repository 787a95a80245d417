"""One call's tensors as an .npz file, the form in which inputs and outputs travel between processes."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np


def load(path: str) -> dict[str, np.ndarray]:
    with np.load(path, allow_pickle=False) as file:
        return {name: file[name] for name in file.files}


def largest_value(path: str) -> float:
    """The magnitude of the largest finite float in a file."""
    floats = [values for values in load(path).values() if values.dtype.kind == "f"]
    return max((float(np.abs(values[np.isfinite(values)]).max(initial=0)) for values in floats), default=0.0)


def _arrays(name: str, value: Any) -> dict[str, np.ndarray]:
    """A sequence is stored an item at a time, and ZipMap's maps as their keys and a row each. No value, no array."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        keys = sorted(value[0])
        return {name: np.array([[item[key] for key in keys] for item in value]), f"{name}.keys": np.array(keys)}
    if isinstance(value, (list, tuple)):
        items = flat({f"{name}.{number}": item for number, item in enumerate(value)})
        return {**items, f"{name}.length": np.array(len(value))}
    if not isinstance(value, (np.ndarray, np.generic)):
        return {}
    return {name: np.asarray(value).astype(str) if value.dtype == object else np.asarray(value)}


def flat(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {key: array for name, value in values.items() for key, array in _arrays(name, value).items()}


def write(destination: IO[bytes], values: Mapping[str, Any]) -> None:
    """Not ``np.savez``, whose own parameters take names that a model may use, such as ``file``."""
    with zipfile.ZipFile(destination, "w") as archive:
        for name, array in flat(values).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


def save(path: str, values: Mapping[str, Any]) -> None:
    """The file is whole or absent, since a worker may be ended while it writes."""
    with open(f"{path}.draft", "wb") as file:
        write(file, values)
    os.replace(f"{path}.draft", path)
