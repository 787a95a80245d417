"""The two 8-bit floats, which numpy lacks. float32 carries their values."""

from __future__ import annotations

import numpy as np

#: The bits of the mantissa, the exponent's bias, and how many codes from zero up are finite.
_LAYOUTS = {"float8_e4m3fn": (3, 7, 127), "float8_e5m2": (2, 15, 124)}


def _magnitudes(dtype: str) -> np.ndarray:
    bits, bias, finite = _LAYOUTS[dtype]
    exponents, fractions = np.divmod(np.arange(finite), 2**bits)
    return (fractions / 2**bits + (exponents > 0)) * 2.0 ** (np.maximum(exponents, 1) - bias)


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """The byte of the nearest value."""
    nearest = np.abs(np.abs(values)[..., None] - _magnitudes(dtype)).argmin(-1)
    return np.asarray(nearest + 128 * (values < 0), np.uint8)


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    return np.asarray(np.sign(values) * _magnitudes(dtype)[encode(values, dtype) % 128], np.float32)
