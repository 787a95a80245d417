"""Calls from .npz and .npy files, with the labels that they may hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from doctor import files
from doctor.file_types import what_it_is
from doctor.models.calls import Call, spread
from doctor.models.model import Model
from matrix.errors import UsageError
from probes.api.models import TensorSpec
from probes.api.tasks import Annotation
from probes.runtime import npz
from probes.tasks.labels import label_text

_LABELS = ("labels", "label", "y", "target", "targets")
#: Of a call with no labels, so many rows are scored.
_MOST_ROWS = 2000
_ENOUGH_CALLS, _LARGEST_BATCH = 64, 32


def _unreadable(path: str, error: Exception | None) -> UsageError:
    start = files.read_bytes(path, 64)
    is_pickled = "object" in str(error).lower()  # numpy raises no kind of its own for that
    other = "" if start.startswith(b"PK") else what_it_is(start)
    why = "it holds Python objects, which are pickles" if is_pickled else "it is damaged, or another kind of file"
    kind = ".npy array" if path.lower().endswith(".npy") else ".npz of arrays"
    return UsageError(f"cannot read {path} as an {kind}: {other or (why if error else 'it holds other files')}.")


def _labels_key(arrays: dict[str, np.ndarray], model: Model) -> str | None:
    taken = {spec.name for spec in model.inputs}
    return next((key for key in _LABELS if key in arrays and key not in taken and taken & set(arrays)), None)


def annotated(arrays: dict[str, np.ndarray], name: str, model: Model, label: Any = None) -> Call:
    """An array of labels is no input. Without one, ``label`` is that of every row."""
    key = _labels_key(arrays, model)
    given = {input_name: values for input_name, values in arrays.items() if input_name != key}
    lengths = {len(values) for values in given.values() if values.ndim}
    rows = lengths.pop() if len(lengths) == 1 else 1
    is_one_signal = all(values.ndim < 2 for values in given.values()) and not key
    if is_one_signal or (rows == 1 and len({values.shape[:1] for values in given.values()}) > 1 and not key):
        return Call(given, name, [Annotation(label=label, context={"is_whole_call": True})])
    labels = [label] * (rows if key else min(rows, _MOST_ROWS))
    if key:
        if arrays[key].shape[:1] != (rows,) and arrays[key].size != rows:
            raise UsageError(f"{name} has {rows} rows, and '{key}' has the shape {list(arrays[key].shape)}.")
        each = arrays[key].reshape(rows, -1).tolist()
        labels = [label_text(one[0]) if len(one) == 1 else one for one in each]
    contexts: list[dict[str, int]] = [{}] * rows
    if (mask := given.get("attention_mask")) is not None and mask.ndim == 2 and mask.shape[0] == rows and mask.size:
        contexts = [{"first": int((row != 0).argmax()), "length": max(int((row != 0).sum()), 1)} for row in mask]
    return Call(
        given, name, [Annotation(label=one, context=context) for one, context in zip(labels, contexts, strict=False)]
    )


def _from_npz(path: str) -> dict[str, np.ndarray]:
    files.read_bytes(path, 1)
    try:
        call = npz.load(path)
    except Exception as error:  # zipfile, zlib and numpy each have kinds of their own
        raise _unreadable(path, error) from None
    if not all(isinstance(values, np.ndarray) for values in call.values()):
        raise _unreadable(path, None)
    return call


def _in_batches(arrays: dict[str, np.ndarray], model: Model) -> list[dict[str, np.ndarray]]:
    """Rows with labels are a dataset, and no single call."""
    lengths = {values.shape[:1] for values in arrays.values()}
    firsts = {(spec.dims or ("",))[0] for spec in model.inputs if spec.name in arrays}
    fixed = [size for size in firsts if isinstance(size, int)]
    if not _labels_key(arrays, model) or len(lengths) != 1 or lengths == {()} or len(fixed) > 1:
        return [arrays]
    (rows,) = lengths.pop()
    size = fixed[0] if fixed else min(max(rows // _ENOUGH_CALLS, 1), _LARGEST_BATCH)
    starts = range(0, rows - rows % size if fixed else rows, size)
    return [{name: values[start : start + size] for name, values in arrays.items()} for start in starts] or [arrays]


def _as_calls(values: np.ndarray, spec: TensorSpec) -> Sequence[np.ndarray]:
    """One item, a stack of items, or a stack of calls."""
    dims = spec.dims
    if not dims or values.ndim not in (len(dims) - 1, len(dims), len(dims) + 1):
        return [values]
    if values.ndim != len(dims):
        return [values[None]] if values.ndim < len(dims) else values  # type: ignore[return-value]
    rows = dims[0] if isinstance(dims[0], int) else 1
    if not 0 < rows <= len(values) or not spec.fits((rows, *values.shape[1:])):
        return [values]
    return values[: len(values) - len(values) % rows].reshape(-1, rows, *values.shape[1:])  # type: ignore[return-value]


def _from_npy(path: str, model: Model, most: int) -> list[dict[str, np.ndarray]]:
    needed = [spec for spec in model.inputs if not spec.optional]
    if len(needed) != 1:
        names = ", ".join(spec.name for spec in needed)
        raise UsageError(f"{path} holds one array, and {model.name} takes {names}. Save them by name in an .npz file.")
    files.read_bytes(path, 1)
    try:
        values = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OSError) as error:
        raise _unreadable(path, error) from None
    calls = _as_calls(values, needed[0])
    return [{needed[0].name: np.array(calls[number])} for number in spread(range(len(calls)), most)]


def from_file(path: str, model: Model, most: int, label: Any = None) -> list[Call]:
    is_npy = path.lower().endswith(".npy")
    calls = _from_npy(path, model, most) if is_npy else _in_batches(_from_npz(path), model)
    names = [path] if len(calls) == 1 else [f"item {number} of {path}" for number in range(len(calls))]
    return [annotated(call, name, model, label) for call, name in zip(calls, names, strict=True)]
