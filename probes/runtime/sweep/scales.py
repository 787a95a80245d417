"""Resize's scales, which float16 converters round: 1/3 becomes 0.33325, and 6 is resized to 1."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

RESIZES = ("Resize", "Upsample")


def _meant(scale: float) -> float:
    if not 0 < scale < 1024 or float(np.float16(scale)) != scale:
        return scale
    simple = float(Fraction(scale).limit_denominator(64))
    return simple if float(np.float16(simple)) == scale else scale


def unrounded(scales: np.ndarray) -> np.ndarray:
    """As float32. Where a simple fraction rounds to exactly that float16 value, the fraction was meant."""
    return np.array([_meant(float(scale)) for scale in scales.ravel()], np.float32).reshape(scales.shape)


def position_of_scales(inputs: int) -> int:
    """Opset 11 put the region of interest before them."""
    return min(inputs - 1, 2)
