"""Resizing and sampling of images, with pixel centres at half steps (align_corners=False)."""

from __future__ import annotations

from functools import partial
from typing import Callable

import numpy as np


def triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - np.abs(distance), 0)


def cubic(distance: np.ndarray, a: float = -0.75) -> np.ndarray:
    d = np.abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d < 1, near, np.where(d < 2, far, 0))


#: The filter of PIL, which torch uses when it antialiases.
soft_cubic = partial(cubic, a=-0.5)


def resize(x: np.ndarray, size: int, kernel: Callable[[np.ndarray], np.ndarray], antialias: bool = False) -> np.ndarray:
    """Antialiasing widens the filter and drops taps beyond the edge; otherwise the edge repeats."""
    for axis in range(2, x.ndim):
        length = x.shape[axis]
        centres = (np.arange(size) + 0.5) * length / size - 0.5
        taps = np.arange(length) if antialias else np.arange(-2, length + 2)
        weights = kernel((taps - centres[:, None]) / (length / size if antialias else 1))
        weights /= weights.sum(-1, keepdims=True)
        x = np.moveaxis(np.tensordot(weights, x.take(taps, axis, mode="clip"), (1, axis)), 0, axis)
    return x


def _sample(image: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Bilinear samples of [channel, height, width] at pixel positions; outside is zero."""
    down = triangle(rows[..., None] - np.arange(image.shape[1]))
    across = triangle(columns[..., None] - np.arange(image.shape[2]))
    return np.asarray(np.einsum("chw,ijh,ijw->cij", image, down, across))


def grid_sample(x: np.ndarray, grid: np.ndarray) -> np.ndarray:
    pixels = ((grid + 1) * x.shape[:1:-1] - 1) / 2
    return np.stack([_sample(image, where[..., 1], where[..., 0]) for image, where in zip(x, pixels)])


def affine_grid(theta: np.ndarray, side: int) -> np.ndarray:
    steps = (2 * np.arange(side) + 1) / side - 1
    points = np.stack([*np.meshgrid(steps, steps), np.ones((side, side))], axis=-1)
    return np.asarray(np.einsum("hwk,nik->nhwi", points, theta))


def roi_align(x: np.ndarray, boxes: np.ndarray, side: int) -> np.ndarray:
    """One sample in the middle of each bin, of boxes inside the first image."""
    middles = (np.arange(side) + 0.5) / side
    spans = [
        (top + middles * (bottom - top), left + middles * (right - left)) for left, top, right, bottom in boxes - 0.5
    ]
    return np.stack([_sample(x[0], *np.meshgrid(*span, indexing="ij")) for span in spans])


def non_max_suppression(boxes: np.ndarray, scores: np.ndarray, overlap: float) -> np.ndarray:
    """Of one image and class: rows of [0, 0, box]."""
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=-1)
    sides = np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(boxes[:, None, :2], boxes[:, :2])
    shared = np.prod(np.maximum(sides, 0), axis=-1)
    ratios = shared / (areas[:, None] + areas - shared)
    kept: list[int] = []
    for box in np.argsort(-scores):
        if (ratios[box, kept] <= overlap).all():
            kept.append(box)
    return np.array([[0, 0, box] for box in kept])
