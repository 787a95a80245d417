"""Indexing, matrix functions and 8-bit arithmetic that numpy has no single call for."""

from __future__ import annotations

from typing import Any

import numpy as np


def put(x: np.ndarray, where: Any, values: np.ndarray, combine: np.ufunc | None = None) -> np.ndarray:
    """A copy with ``x[where] = values``, or with the values combined into it."""
    result = x.copy()
    if combine is None:
        result[where] = values
    else:
        combine.at(result, where, values)
    return result


def along_rows(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(len(columns))[:, None], columns


def matrix_exp(x: np.ndarray) -> np.ndarray:
    total = term = np.eye(len(x))
    for power in range(1, 40):
        term = term @ x / power
        total = total + term
    return total


def upper_factor(x: np.ndarray) -> np.ndarray:
    """Of the LU decomposition, with partial pivoting."""
    upper = x.copy()
    for column in range(len(x) - 1):
        pivot = column + int(np.abs(upper[column:, column]).argmax())
        upper[[column, pivot]] = upper[[pivot, column]]
        upper[column + 1 :] -= np.outer(upper[column + 1 :, column] / upper[column, column], upper[column])
    return np.triu(upper)


def quantize(x: np.ndarray, scale: float, zero: int = 128) -> np.ndarray:
    return np.clip(np.round(x / scale) + zero, 0, 255).astype(np.int64)


def dynamic_quantize(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    low, high = min(x.min(), 0), max(x.max(), 0)
    scale = (high - low) / 255
    zero = round(-low / scale)
    return quantize(x, scale, zero), np.asarray(scale), np.asarray(zero)


def unpack_4bit(packed: np.ndarray) -> np.ndarray:
    """Two values a byte, the low half first, with 8 as zero."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1) - 8
