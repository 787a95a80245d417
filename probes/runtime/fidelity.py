"""How close a model's outputs are to the original's, in dB, computed in float64.

Raw SNR passes broken models, so padded positions are left out, logits are compared after
softmax and by their top choice, and the worst output counts.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from probes.api.trials import PERFECT, Fidelity
from probes.reference.layers import softmax

#: Two classes whose probabilities are this close in the original are a tie, and either is right.
_NEAR_TIE = 0.9
_FIRST_FEW = 4

if TYPE_CHECKING:
    Tensors = Mapping[str, np.ndarray]
    #: A call's inputs, the original's outputs, and the other model's.
    Comparison = tuple[Tensors, Tensors, Tensors]


def _energies(true: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Of the signal and of the error. Where the original is not finite, the other must be the same."""
    true, other = true.astype(np.float64).ravel(), other.astype(np.float64).ravel()
    finite = np.isfinite(true)
    if not finite.all():
        if not np.array_equal(true[~finite], other[~finite], equal_nan=True):
            return 0.0, math.inf
        true, other = true[finite], other[finite]
    with np.errstate(all="ignore"):
        return float(np.square(true).sum()), float(np.square(true - other).sum())


def _decibels(signal: float, noise: float) -> float:
    if not math.isfinite(noise):
        return -PERFECT
    return PERFECT if noise == 0 else min(max(10 * math.log10(max(signal, 1e-30) / noise), -PERFECT), PERFECT)


def snr(true: np.ndarray, other: np.ndarray) -> float:
    return _decibels(*_energies(true, other))


def _unpadded(values: np.ndarray, inputs: Tensors, output: str) -> np.ndarray:
    decodes = any(name.startswith("decoder_input") for name in inputs) and not output.startswith("encoder")
    mask = inputs.get("decoder_attention_mask" if decodes else "attention_mask")
    per_token = mask is not None and mask.ndim == 2 and values.shape[:2] == mask.shape
    return values[mask != 0] if mask is not None and per_token and (values.ndim > 2 or output != "logits") else values


class _Tally:
    def __init__(self, output: str, logits: bool) -> None:
        self._output, self._logits = output, logits
        self._energies: list[tuple[float, float]] = []
        self._agreeing = self._decided = 0
        self._mismatch = ""

    def add(self, inputs: Tensors, true: np.ndarray, other: np.ndarray | None) -> None:
        if other is None or (other.shape != true.shape and not other.size == true.size == 1):
            self._mismatch = "is missing" if other is None else f"has shape {other.shape}, not {true.shape}"
            return
        if true.dtype.kind not in "fiub":
            self._mismatch = self._mismatch if np.array_equal(true, other) else "differs"
            self._energies.append((1.0, 0.0))
            return
        true, other = (_unpadded(values.reshape(true.shape), inputs, self._output) for values in (true, other))
        if np.isfinite(true).all() and not np.isfinite(other).all():
            self._mismatch = "holds NaN or infinity"
            return
        if self._logits and true.ndim and true.shape[-1] > 1 and true.dtype.kind == "f":
            true, other = softmax(true.astype(np.float64)), softmax(other.astype(np.float64))
            second, first = np.moveaxis(np.partition(true, -2, axis=-1)[..., -2:], -1, 0)
            decided = second < _NEAR_TIE * first
            self._decided += int(decided.sum())
            self._agreeing += int((decided & (true.argmax(-1) == other.argmax(-1))).sum())
        self._energies.append(_energies(true, other))

    def result(self) -> Fidelity:
        """The error is the jackknife's: from how the figure moves as each call is left out, while a signal is left."""
        signal, noise = (sum(pair[side] for pair in self._energies) for side in (0, 1))
        left = [(signal - own, max(noise - error, noise / 100)) for own, error in self._energies if own < signal]
        without = [_decibels(*pair) for pair in left]
        error_db = math.sqrt((len(without) - 1) * np.var(without)) if without else 0.0
        agreement = self._agreeing / self._decided if self._decided else None
        decibels = -PERFECT if self._mismatch else _decibels(signal, noise)
        first_db = _decibels(*self._energies[0]) if self._energies else PERFECT
        return Fidelity(decibels, self._output, self._mismatch, agreement, error_db, len(self._energies), first_db)


def measure(runs: Iterable[Comparison], logits: Sequence[str] = (), early_stop_db: float = -PERFECT) -> Fidelity:
    """``runs`` is not read to its end if the first few calls stay under ``early_stop_db``."""
    tallies: dict[str, _Tally] = {}
    for number, (inputs, true, other) in enumerate(runs, 1):
        for name, values in true.items():
            tally = tallies.setdefault(name, _Tally(name, name == "logits" or name in logits))
            tally.add(inputs, values, other.get(name))
        if number == _FIRST_FEW and any(tally.result().snr_db < early_stop_db for tally in tallies.values()):
            break
    results = [tally.result() for tally in tallies.values()]
    agreement = min((result.agreement for result in results if result.agreement is not None), default=None)
    worst = min(results, key=lambda result: result.snr_db, default=Fidelity(PERFECT))
    return worst._replace(agreement=agreement, first_db=min((result.first_db for result in results), default=PERFECT))
