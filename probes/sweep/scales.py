"""Resize's scales, which float16 converters round."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

RESIZES = ("Resize", "Upsample")


def unrounded(values: np.ndarray) -> np.ndarray:
    """A scale of 1/3 in float16 resizes 6 to 1. The simplest fraction that rounds to it is what was meant."""

    def meant(scale: float) -> float:
        simple = Fraction(scale).limit_denominator(64) if np.isfinite(scale) else scale
        return float(simple) if np.float16(float(simple)) == np.float16(scale) else scale

    return np.array([meant(float(scale)) for scale in values.ravel()]).reshape(values.shape)
