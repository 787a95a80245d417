"""Judge a backend's result against the float64 reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Difference(NamedTuple):
    """``error`` is None where no number describes the difference; ``fault`` then says why."""

    error: float | None
    fault: str = ""

    def within(self, tolerance: float) -> bool:
        return self.error is not None and self.error <= tolerance

    def describe(self, tolerance: float) -> str:
        return self.fault or f"the result is off by {self.error:.2g}; at most {tolerance:g} is right"


def error_of(got: np.ndarray, expected: np.ndarray) -> float:
    """The largest error, each relative to its own value plus the typical (RMS) value."""
    if not expected.size:
        return 0.0
    scale = np.abs(expected) + (float(np.sqrt(np.mean(np.square(expected)))) or 1.0)
    return float(np.max(np.abs(got - expected) / scale))


def difference(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], steps: int = 0) -> Difference:
    """Compare each output. Integer results must be exact, to within ``steps``."""
    if len(outputs) != len(expected):
        return Difference(None, f"{len(outputs)} outputs came back, not {len(expected)}")
    worst = 0.0
    for output, reference in zip(outputs, expected):
        got = np.asarray(output, dtype=np.float64)
        if got.shape != reference.shape and not got.size == reference.size == 1:
            return Difference(None, f"the result has shape {got.shape}, not {reference.shape}")
        if not np.isfinite(got).all():
            return Difference(None, "the result holds NaN or infinity")
        if reference.dtype.kind == "f":
            worst = max(worst, error_of(got, reference))
            continue
        differing = np.count_nonzero(np.abs(got - reference) > steps)
        if differing:
            return Difference(None, f"{differing} of {reference.size} integer values differ")
    return Difference(worst)
