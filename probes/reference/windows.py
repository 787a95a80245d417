"""Convolution and pooling, in any number of spatial axes. Tensors are [batch, channel, *space]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def _each(value: int | Sequence[int], count: int) -> list[int]:
    return [value] * count if isinstance(value, int) else list(value)


def _every(x: np.ndarray, steps: Sequence[int]) -> np.ndarray:
    """A view that takes these steps along the last axes."""
    return x[tuple(slice(None, None, step) for step in [1] * (x.ndim - len(steps)) + list(steps))]


def windows(
    x: np.ndarray,
    kernel: Sequence[int],
    stride: int | Sequence[int] = 1,
    pad: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
) -> np.ndarray:
    """[batch, channel, *positions, *kernel]. ``pad`` lists every start, then every end."""
    rank = len(kernel)
    pads, gaps = _each(pad, 2 * rank), _each(dilation, rank)
    if any(pads):
        x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])])
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps)]
    view = sliding_window_view(x, spans, axis=tuple(range(2, 2 + rank)))
    return _every(view, [*_each(stride, rank), *gaps])


def per_channel(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def conv(x: np.ndarray, w: np.ndarray, b: np.ndarray | None = None, groups: int = 1, **geometry: Any) -> np.ndarray:
    rank = w.ndim - 2
    summed = ([1, *range(2 + rank, 2 + 2 * rank)], list(range(1, 2 + rank)))
    patches = np.split(windows(x, w.shape[2:], **geometry), groups, axis=1)
    parts = [np.tensordot(patch, filters, summed) for patch, filters in zip(patches, np.split(w, groups))]
    y = np.moveaxis(np.concatenate(parts, axis=-1), -1, 1)
    return y if b is None else y + per_channel(b, y)


def conv_transpose(x: np.ndarray, w: np.ndarray, stride: int) -> np.ndarray:
    """Spread the input out, then convolve with the mirrored filters."""
    spread = np.zeros((*x.shape[:2], *((size - 1) * stride + 1 for size in x.shape[2:])))
    _every(spread, [stride] * (x.ndim - 2))[...] = x
    mirrored = np.flip(w, tuple(range(2, w.ndim))).swapaxes(0, 1)
    return conv(spread, mirrored, pad=[size - 1 for size in w.shape[2:]] * 2)


def pool(x: np.ndarray, reduce: Callable[..., Any], size: int = 2, stride: int = 2) -> np.ndarray:
    rank = x.ndim - 2
    return np.asarray(reduce(windows(x, [size] * rank, stride), axis=tuple(range(-rank, 0))))


def adaptive_pool(x: np.ndarray, reduce: Callable[..., Any], size: int) -> np.ndarray:
    for axis in range(2, x.ndim):
        length = x.shape[axis]
        bins = [range(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]
        x = np.stack([reduce(x.take(list(members), axis), axis=axis) for members in bins], axis)
    return x


def unfold(x: np.ndarray, size: int) -> np.ndarray:
    patches = windows(x, [size, size]).transpose(0, 1, 4, 5, 2, 3)
    return patches.reshape(x.shape[0], x.shape[1] * size * size, -1)


def fold(columns: np.ndarray, side: int, size: int) -> np.ndarray:
    count = side - size + 1
    patches = columns.reshape(len(columns), -1, size, size, count, count)
    image = np.zeros((*patches.shape[:2], side, side))
    for row, column in np.ndindex(size, size):
        image[:, :, row : row + count, column : column + count] += patches[:, :, row, column]
    return image
