"""Find the parts of an output that have a scale of their own, such as the scores beside a detector's pixels."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

#: Fewer values than this may be small by chance.
FEWEST_VALUES = 8
#: A part's largest value is this many times under the smallest peak of the channels outside it.
_GAP = 10.0
#: Channels under this share of the largest value hold only its rounding.
_ROUNDING = 1e-6
#: Parts come from concatenation, so on a long axis they lie in a few runs.
_MOST_RUNS, _SHORT_AXIS = 2, 16
_MOST_PARTS = 3
#: The spread of an output counts as at least this share of its mean.
_LEAST_SPREAD = 1e-3
#: It is a part of its own if the mean is this many times as large.
_LARGE_OFFSET = 10.0


def _runs(channels: np.ndarray) -> list[str]:
    """``0 to 3`` for each stretch of neighbours."""
    stretches = np.split(channels, np.flatnonzero(np.diff(channels) > 1) + 1)
    return [f"{one[0]} to {one[-1]}" if len(one) > 1 else str(one[0]) for one in stretches]


class _Axis:
    """By channel: the largest magnitude, and the sums of the squared values, errors and noise floor."""

    def __init__(self, length: int) -> None:
        self.peak, self.signal, self.noise, self.floor = np.zeros((4, length))
        self.values_per_channel = 0

    def quiet_channels(self) -> Iterator[np.ndarray]:
        peaks = np.sort(self.peak)[::-1]
        gaps = np.flatnonzero((peaks[:-1] > _GAP * peaks[1:]) & (peaks[1:] > _ROUNDING * peaks[0]))
        for gap in gaps[:_MOST_PARTS]:
            quiet = np.flatnonzero(self.peak <= peaks[gap + 1])
            lies_together = len(peaks) <= _SHORT_AXIS or len(_runs(quiet)) <= _MOST_RUNS
            if lies_together and len(quiet) * self.values_per_channel >= FEWEST_VALUES:
                yield quiet


class Channels:
    """Adds up one output along its second axis and its last. It then gives each part's name, signal and noise."""

    def __init__(self) -> None:
        self._axes: dict[tuple[int, int], _Axis] = {}
        self._size, self._sum, self._signal, self._noise = 0, 0.0, 0.0, 0.0

    def add(self, true: np.ndarray, noise: np.ndarray, floor: np.ndarray) -> None:
        signal = np.square(true)
        self._size += true.size
        self._sum += float(true.sum())
        self._signal += float(signal.sum())
        self._noise += max(float(noise.sum() - floor.sum()), 0.0)
        for axis in {min(1, true.ndim - 1), true.ndim - 1} if true.ndim else ():
            # Small odds are small because others are large, and have no scale of their own.
            if true.min() >= 0 and np.allclose(true.sum(axis), 1, atol=1e-2):
                continue
            others = tuple(other for other in range(true.ndim) if other != axis)
            sums = self._axes.setdefault((axis - true.ndim, true.shape[axis]), _Axis(true.shape[axis]))
            sums.peak = np.maximum(sums.peak, np.sqrt(signal.max(others)))
            sums.signal += signal.sum(others)
            sums.noise += noise.sum(others)
            sums.floor += floor.sum(others)
            sums.values_per_channel += true.size // true.shape[axis]

    def __iter__(self) -> Iterator[tuple[str, float, float]]:
        for (axis, _), sums in self._axes.items():
            for quiet in sums.quiet_channels():
                name = f"at {', '.join(_runs(quiet))} along axis {axis}"
                yield name, float(sums.signal[quiet].sum()), float((sums.noise - sums.floor)[quiet].sum())
        offset = self._sum * self._sum / max(self._size, 1)  # a power would raise where this gives infinity
        spread = self._signal - offset
        if self._size >= FEWEST_VALUES and offset > _LARGE_OFFSET**2 * spread > offset * _ROUNDING**2:
            yield "once its mean is taken off", max(spread, offset * _LEAST_SPREAD**2), self._noise
