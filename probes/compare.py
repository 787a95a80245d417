"""Judge a backend's result against the float64 reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

#: A value that is so many times all others, such as a mask's, is not typical. It would hide every error in them.
FILLER = 1e3


class Difference(NamedTuple):
    """``error`` is None where no number describes the difference; ``fault`` then says why."""

    error: float | None
    fault: str = ""
    #: The position of the output that differs the most.
    output: int = 0

    def within(self, tolerance: float) -> bool:
        return self.error is not None and self.error <= tolerance

    def describe(self, tolerance: float, subject: str = "the result") -> str:
        return f"{subject} {self.fault or f'is off by {self.error:.2g}; at most {tolerance:g} is right'}"


def error_of(got: np.ndarray, expected: np.ndarray) -> float:
    """The largest error, each relative to its own value plus the typical (RMS) value."""
    if not expected.size:
        return 0.0
    sizes = np.abs(expected)
    others = sizes[sizes < sizes.max()]
    if sizes.max() < FILLER * max(others.max(initial=0), 1) or not others.any():
        others = sizes
    peak = float(others.max()) or 1.0  # the squares of large values would overflow
    typical = peak * float(np.sqrt(np.mean(np.square(others / peak)))) or 1.0
    return float(np.max(np.abs(got - expected) / (sizes + typical)))


def _of_one(output: np.ndarray, reference: np.ndarray, steps: int) -> Difference:
    got = np.asarray(output)
    if got.shape != reference.shape and not got.size == reference.size == 1:
        return Difference(None, f"has shape {got.shape}, not {reference.shape}")
    known = ~np.isnan(reference.ravel())
    got, reference = got.ravel()[known], reference.ravel()[known]
    if not np.isfinite(got).all():
        return Difference(None, "holds NaN or infinity")
    if reference.dtype.kind == "f":
        return Difference(error_of(got.astype(np.float64), reference))
    # As Python's own integers, since float64 would round the large ones and int64 wrap their difference.
    differing = sum(abs(ours - true) > steps for ours, true in zip(got.tolist(), reference.tolist()))
    return Difference(None, f"differs in {differing} of {reference.size} integers") if differing else Difference(0.0)


def difference(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], steps: int = 0) -> Difference:
    """Integer results must be exact, to within ``steps``. Where NaN is expected, nothing is compared."""
    found = [_of_one(*pair, steps)._replace(output=number) for number, pair in enumerate(zip(outputs, expected))]
    if faulty := [one for one in found if one.error is None]:
        return faulty[0]
    if len(outputs) != len(expected):
        return Difference(None, f"has {len(outputs)} parts, not {len(expected)}")
    return max(found, key=lambda one: one.error or 0.0)
