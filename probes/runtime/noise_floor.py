"""How far the original moves by itself, which no backend is to blame for.

A random model moves from run to run. Any model may move far when its input changes in the last bits, as at a tie.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Callable

import numpy as np

from probes.api.trials import MOST_IN_A_SETTING, Sample
from probes.runtime import npz
from probes.runtime.fidelity import Comparison

if TYPE_CHECKING:
    Arrays = Mapping[str, np.ndarray]

#: How often a random model runs on each call.
RUNS = 8
_NUDGE = 1e-6
#: The squared error of one nudge, times this, is what another runtime's rounding may give.
_NUDGE_MARGIN = 100.0
#: For integers, and for draws: their mean is raised to twice the worst one, and more where they vary widely.
_MARGIN, _WIDEST_MARGIN = 2.0, 100.0


def _markers(values: np.ndarray) -> np.ndarray:
    kinds, times = np.unique(values, return_counts=True)
    return np.isin(values, kinds[(times > max(values.size / 5, 1)) & (times < values.size)])


def _nudged(inputs: Arrays, usual: Arrays) -> dict[str, np.ndarray]:
    """The floats, each off by a millionth of itself and of the ``usual`` call's values.

    A marker among other values, such as 0 or -999, is exact in every runtime, and stays.
    """
    random, found = np.random.default_rng(0), {}
    for name, values in inputs.items():
        if values.dtype.kind == "f" and values.size and "mask" not in name.lower():
            like = usual.get(name, values)
            scale = np.abs(values) + (np.abs(like[np.isfinite(like)]).mean() if np.isfinite(like).any() else 0)
            step = _NUDGE * np.nan_to_num(scale, posinf=0) * random.uniform(-1, 1, values.shape)
            found[name] = np.asarray(np.where(_markers(values), values, values + step), values.dtype)
    return found


def when_nudged(run: Callable[[Arrays], Arrays], inputs: Arrays, usual: Arrays, true: Arrays) -> Arrays | None:
    """The outputs of a nudged call. None if there is nothing to nudge.

    An output that changes its shape would excuse any error. So where a setting is to blame, such as a size that is
    given as a float and then rounds down, only the other inputs are nudged.
    """

    def keeps_shapes(outputs: Arrays) -> bool:
        return all(name in outputs and outputs[name].shape == values.shape for name, values in true.items())

    moved = _nudged(inputs, usual)
    if not moved:
        return None
    outputs = run({**inputs, **moved})
    if keeps_shapes(outputs):
        return outputs
    small = [name for name, values in moved.items() if values.size <= MOST_IN_A_SETTING]
    settings = [name for name in small if not keeps_shapes(run({**inputs, name: moved[name]}))]
    if not settings or len(settings) == len(inputs):
        return outputs
    return run({**inputs, **{name: values for name, values in moved.items() if name not in settings}})


def _squared_error(true: np.ndarray, other: np.ndarray | None) -> np.ndarray:
    if other is None or other.shape != true.shape:
        return np.array(np.inf)
    if true.dtype.kind not in "fc":
        return np.asarray(true != other, np.float64)
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.square(np.abs(true - other).astype(np.float64)), posinf=0)


def _floor(true: np.ndarray, others: Sequence[np.ndarray | None]) -> np.ndarray:
    errors = [_squared_error(true, other) for other in others]
    totals = [float(error.sum()) for error in errors]
    if not np.isfinite(totals).all() or not max(totals):
        return np.array(max(totals))
    if len(errors) == 1:
        return errors[0] * (_NUDGE_MARGIN if true.dtype.kind in "fc" else _MARGIN**2)
    spread = max(totals) / max(min(totals), max(totals) / _WIDEST_MARGIN)
    return np.sum(errors, 0) / sum(totals) * max(totals) * min(_MARGIN * spread, _WIDEST_MARGIN)


def of(true: Arrays, others: Sequence[Arrays]) -> dict[str, np.ndarray]:
    """For each output that moved. ``others`` are the original's outputs from one nudged call, or from several draws."""
    floors = {name: _floor(values, [other.get(name) for other in others]) for name, values in true.items()}
    return {name: floor for name, floor in floors.items() if floor.any()}


def save(sample: Sample, true: Arrays, others: Sequence[Arrays]) -> None:
    if floors := of(true, others):
        npz.save(sample.noise_floor_file, floors)


def against_original(sample: Sample, outputs: Arrays) -> Comparison:
    floor = npz.load(sample.noise_floor_file) if os.path.exists(sample.noise_floor_file) else {}
    return Comparison(npz.load(sample.inputs), npz.load(sample.expected), outputs, floor)
