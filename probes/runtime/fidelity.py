"""How close a model's outputs are to the original's, computed in float64.

One SNR over everything passes broken models. So the worst output counts, and its worst call and its worst part
are measured too. Padded positions are left out, logits are compared after softmax and by their top choice,
and integers by how many are equal.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from probes.api.trials import PERFECT, Fidelity, Weakest
from probes.reference.layers import softmax
from probes.runtime.parts import FEWEST_VALUES, Channels

#: Two classes whose probabilities are this close in the original are a tie, and either is right.
_NEAR_TIE = 0.9
_FIRST_FEW = 4
#: A call with less than this share of the usual power is judged as if it had that much: the rest is rounding.
_QUIETEST_CALL = 1e-7
#: Logits whose own noise has more than this share of their power are compared as they are.
_STEADY_LOGITS = 1e-6
#: Among this many integers, nine tenths of them one value, those that keep that value do not count.
_SPARSE_SIZE = 100
#: A logit this far under the largest has no probability left.
_NO_CHANCE = 30.0
_FILLER_TIMES = 100.0


class Comparison(NamedTuple):
    """One call: its inputs, the original's outputs, and the other model's."""

    inputs: Mapping[str, np.ndarray]
    true: Mapping[str, np.ndarray]
    other: Mapping[str, np.ndarray]
    #: By output: the squared error of each value that the original's own noise explains.
    noise_floor: Mapping[str, np.ndarray] = {}


def decibels(signal: float, noise: float) -> float:
    if not math.isfinite(noise):
        return -PERFECT
    return PERFECT if noise <= 0 else min(max(10 * math.log10(max(signal, 1e-30) / noise), -PERFECT), PERFECT)


def _finite_part(true: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """With zeros where the original is not finite. None unless the other is the same there."""
    finite = np.isfinite(true)
    if finite.all():
        return true, other
    if not np.array_equal(true[~finite], other[~finite], equal_nan=True):
        return None
    return np.where(finite, true, 0), np.where(finite, other, 0)


def snr(true: np.ndarray, other: np.ndarray) -> float:
    pair = _finite_part(true.astype(np.float64).ravel(), other.astype(np.float64).ravel())
    with np.errstate(all="ignore"):
        return decibels(np.square(pair[0]).sum(), np.square(pair[0] - pair[1]).sum()) if pair else -PERFECT


def _without_filler(true: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With zeros for a repeated value that dwarfs all others, such as a mask's -1e9, where the other has it too."""
    sizes = np.abs(true)
    is_filler = sizes == sizes.max()
    if is_filler.sum() < 2 or not 0 < _FILLER_TIMES * sizes.max(where=~is_filler, initial=0) < sizes.max() < np.inf:
        return true, other
    is_filler &= np.isclose(other, true, rtol=0.1)
    return np.where(is_filler, 0, true), np.where(is_filler, 0, other)


def _before_softmax(true: np.ndarray, other: np.ndarray) -> float:
    """The dB of the classes that either model gives a chance, so not of masked ones, without each row's offset."""
    live = (true > true.max(-1, keepdims=True) - _NO_CHANCE) | (other > other.max(-1, keepdims=True) - _NO_CHANCE)
    return snr(*(np.where(live, one - one.mean(-1, keepdims=True, where=live), 0) for one in (true, other)))


def _real_positions(true: np.ndarray, inputs: Mapping[str, np.ndarray], output: str) -> Any:
    """An index that leaves out the padding, but only where the mask surely marks real tokens with 1.

    torch's own layers mark the padding with True, and an additive mask has 0 for a real token.
    """
    decodes = any(name.startswith("decoder_input") for name in inputs) and not output.startswith("encoder")
    mask = inputs.get("decoder_attention_mask" if decodes else "attention_mask")
    if mask is None or mask.ndim != 2 or true.shape[:2] != mask.shape or (true.ndim == 2 and output == "logits"):
        return ...
    real = mask == 1
    if real.all() or not (real | (mask == 0)).all() or not real.any(1).all():
        return ...
    if mask.dtype == bool and not real[:, 0].all():
        return ...
    is_blank = true[real].size > 1 and (true[real] == true[real].flat[0]).all()  # as a model leaves its padding
    return ... if is_blank and (true != true[real].flat[0]).any() else real


def _differ_in_length(true: np.ndarray, other: np.ndarray) -> bool:
    """Along one axis, and no more."""
    return true.ndim == other.ndim and sum(np.not_equal(true.shape, other.shape)) == 1


class _Call(NamedTuple):
    """The sums of squares of one output in one call. For integers they count values instead."""

    number: int
    size: int
    signal: float
    noise: float
    floor: float
    #: For logits: the dB before softmax, which one unsure prediction does not move.
    raw_db: float = -PERFECT


class _Tally:
    """One output, over the calls."""

    def __init__(self, output: str, is_logits: bool, length_may_differ: bool) -> None:
        self._output, self._is_logits, self._length_may_differ = output, is_logits, length_may_differ
        self._floats: list[_Call] = []
        self._integers: list[_Call] = []
        self._common: Counter[object] = Counter()
        self._common_kept: Counter[object] = Counter()
        self._channels = Channels()
        self._agreeing = self._decided = 0
        self._mismatch: Weakest | None = None

    @property
    def power(self) -> float:
        """The mean square of a value."""
        return sum(call.signal for call in self._floats) / max(sum(call.size for call in self._floats), 1)

    def _add_integers(self, number: int, true: np.ndarray, other: np.ndarray, floor: np.ndarray) -> None:
        self._integers.append(_Call(number, true.size, true.size, float(np.sum(true != other)), float(floor.sum())))
        middle = np.sort(true, axis=None)[true.size // 2].item()
        self._common[middle] += int(np.sum(true == middle))
        self._common_kept[middle] += int(np.sum((true == middle) & (other == middle)))

    def _counted_integers(self) -> float:
        """Rare hits would hide among the values that stand for none."""
        total, (value, times) = sum(call.size for call in self._integers), self._common.most_common(1)[0]
        return max(total - self._common_kept[value], 1) if total >= _SPARSE_SIZE and times > 0.9 * total else total

    def _add_logits(self, number: int, true: np.ndarray, other: np.ndarray) -> None:
        raw_db = _before_softmax(true, other)
        true, other = softmax(true), softmax(other)
        second, first = np.moveaxis(np.partition(true, -2, axis=-1)[..., -2:], -1, 0)
        decided = second < _NEAR_TIE * first
        self._decided += int(decided.sum())
        self._agreeing += int((decided & (true.argmax(-1) == other.argmax(-1))).sum())
        true, other = _finite_part(true, other) or (np.zeros(1), np.full(1, np.inf))
        signal, noise = float(np.square(true).sum()), float(np.square(true - other).sum())
        self._floats.append(_Call(number, true.size, signal, noise, 0.0, raw_db))

    def _add_floats(self, number: int, true: np.ndarray, other: np.ndarray, floor: np.ndarray) -> None:
        true, other = true.astype(np.float64), other.astype(np.float64)
        has_classes = self._is_logits and true.ndim and true.shape[-1] > 1
        if has_classes and not (floor.any() and floor.sum() > _STEADY_LOGITS * np.square(true).sum()):
            self._add_logits(number, true, other)
        elif (pair := _finite_part(*_without_filler(true, other))) is None:
            self._mismatch = Weakest(-PERFECT, self._output, number, "is finite where the original's is not")
        elif size := int(np.isfinite(true).sum()):
            noise = np.square(pair[0] - pair[1])
            self._floats.append(_Call(number, size, *(float(one.sum()) for one in (np.square(pair[0]), noise, floor))))
            self._channels.add(pair[0], noise, floor)

    def add(self, number: int, call: Comparison) -> None:
        true, other = call.true[self._output], call.other.get(self._output)
        floor = np.broadcast_to(call.noise_floor.get(self._output, 0.0), true.shape)
        if self._output in call.noise_floor and np.isinf(floor).any():  # the original itself gives other shapes
            return
        if self._length_may_differ and other is not None and _differ_in_length(true, other):
            return
        if other is None or (other.shape != true.shape and not other.size == true.size == 1):
            problem = "is missing" if other is None else f"has shape {other.shape}, not {true.shape}"
            self._mismatch = self._mismatch or Weakest(-PERFECT, self._output, number, problem)
            return
        if true.dtype.kind == "c":
            true, other, floor = (np.stack([one.real, one.imag], -1) for one in (true, other, floor * (1 + 1j)))
        real = _real_positions(true, call.inputs, self._output)
        true, other, floor = true[real], other.reshape(true.shape)[real], floor[real]
        if not true.size:
            return
        if true.dtype.kind != "f":
            self._add_integers(number, true, other, floor)
        elif np.isfinite(true).all() and not np.isfinite(other).all():
            self._mismatch = self._mismatch or Weakest(-PERFECT, self._output, number, "holds NaN or infinity")
        else:
            with np.errstate(all="ignore"):
                self._add_floats(number, true, other, floor)

    def _weakest_call(self, usual_power: float) -> Weakest:
        """A value or two may be near zero by chance, so a small output is held to its usual power."""
        found = [Weakest()]
        for call in self._floats:
            least = usual_power * call.size * max(4.0 ** (1 - call.size), _QUIETEST_CALL)
            snr_db = max(decibels(max(call.signal, least), call.noise - call.floor), call.raw_db)
            found.append(Weakest(snr_db, self._output, call.number))
        for call in self._integers:
            if call.size >= 2 * FEWEST_VALUES and call.noise - call.floor > call.size / 2:
                found.append(Weakest(0.0, self._output, call.number, "differs in most of its values"))
        return min(found, key=lambda one: one.snr_db)

    def _weakest_part(self) -> Weakest:
        found = [Weakest(decibels(signal, noise), self._output, part=name) for name, signal, noise in self._channels]
        return min([Weakest(), *found], key=lambda one: one.snr_db)

    def _error_db(self, signal: float, noise: float) -> float:
        """The jackknife's: from how the figure moves as each call is left out, while a signal is left."""
        others = [call for call in self._floats if call.signal < signal]
        without = [decibels(signal - call.signal, max(noise - call.noise, noise / 100)) for call in others]
        return math.sqrt((len(without) - 1) * np.var(without)) if without else 0.0

    def result(self, usual_power: float = 0.0) -> Fidelity:
        if self._mismatch:
            return Fidelity(-PERFECT, self._output, self._mismatch.problem, calls=1, weakest_call=self._mismatch)
        calls = self._floats or self._integers
        signal, noise = sum(call.signal for call in calls), sum(call.noise for call in calls)
        beyond_floor = sum(max(call.noise - call.floor, 0.0) for call in calls) if math.isfinite(noise) else noise
        snr_db = decibels(signal, noise)
        agreement = self._agreeing / self._decided if self._decided else None
        return Fidelity(
            snr_db,
            self._output,
            agreement=agreement,
            agreement_error=math.sqrt(agreement * (1 - agreement) / self._decided) if agreement else 0.0,
            error_db=self._error_db(signal, noise),
            calls=len(calls),
            first_db=decibels(calls[0].signal, calls[0].noise) if self._floats else PERFECT,
            excused_db=(decibels(signal, beyond_floor) if self._floats else PERFECT) - snr_db,
            equal=1 - beyond_floor / self._counted_integers() if self._integers else None,
            weakest_call=self._weakest_call(usual_power or self.power),
            weakest_part=self._weakest_part(),
            empty=() if calls else (self._output,),
        )


def _worst(results: Sequence[Fidelity]) -> Fidelity:
    """Each figure from the output that does worst by it. Integers give the dB only where there is nothing else."""
    if not results:
        return Fidelity(PERFECT)
    floats = [one for one in results if one.equal is None and one.calls]
    worst = min(floats or results, key=lambda one: (one.judged_db, one.snr_db))
    least_equal = min(results, key=lambda one: 1.0 if one.equal is None else one.equal - 1e-12)
    with_logits = [one for one in results if one.agreement is not None]
    least_agreeing = min(with_logits, key=lambda one: (one.agreement or 0.0) - one.agreement_error, default=worst)
    return worst._replace(
        agreement=least_agreeing.agreement,
        agreement_error=least_agreeing.agreement_error,
        calls=max(one.calls for one in results),
        first_db=min(one.first_db for one in results),
        equal=least_equal.equal,
        least_equal=least_equal.output,
        weakest_call=min((one.weakest_call for one in results), key=lambda one: one.snr_db),
        weakest_part=min((one.weakest_part for one in results), key=lambda one: one.snr_db),
        empty=tuple(name for one in results for name in one.empty),
    )


class Meter:
    """Adds up the comparisons of a model's calls. ``logits`` names the outputs that hold such, beside "logits"."""

    def __init__(self, logits: Sequence[str] = (), lengths_may_differ: bool = False, has_softmax: bool = True) -> None:
        self._logits, self._lengths_may_differ = ("logits", *logits) if has_softmax else logits, lengths_may_differ
        self._tallies: dict[str, _Tally] = {}
        self.calls = 0

    def _tally(self, name: str) -> _Tally:
        return _Tally(name, name in self._logits, self._lengths_may_differ)

    def add(self, call: Comparison) -> None:
        for name in call.true:
            self._tallies.setdefault(name, self._tally(name)).add(self.calls, call)
        self.calls += 1

    def result(self) -> Fidelity:
        return _worst([tally.result() for tally in self._tallies.values()])

    def is_hopeless(self, least_db: float) -> bool:
        """The first few calls stay under that figure."""
        return self.calls == _FIRST_FEW and self.result().judged_db < least_db

    def apart(self, call: Comparison) -> Fidelity:
        """Of an edge case by itself. The calls so far only say how large its outputs usually are."""
        results = []
        for name in call.true:
            tally = self._tally(name)
            tally.add(0, call)
            results.append(tally.result(self._tallies[name].power if name in self._tallies else 0.0))
        return _worst(results)


def measure(calls: Iterable[Sequence[Mapping[str, np.ndarray]]], logits: Sequence[str] = ()) -> Fidelity:
    """Each call is a ``Comparison``, or its fields."""
    meter = Meter(logits)
    for call in calls:
        meter.add(Comparison(*call))
    return meter.result()
