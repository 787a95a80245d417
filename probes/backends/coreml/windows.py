"""The ops of an ML program that slide a window or resize a picture, in torch."""

from __future__ import annotations

import math
from typing import Any, Callable

from torch.nn import functional as F


def _sides(x: Any, spans: Any, strides: Any, pad_type: str, pad: Any) -> list[tuple[int, int]]:
    """The padding before and after, for each spatial axis."""
    if pad_type == "custom":
        return list(zip(pad[::2], pad[1::2]))
    totals = [
        0 if pad_type == "valid" else max((math.ceil(size / stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(x.shape[2:], spans, strides)
    ]
    return [(total // 2, total - total // 2)[:: -1 if pad_type == "same_lower" else 1] for total in totals]  # type: ignore[misc]


def _padded(x: Any, sides: list[tuple[int, int]], value: float = 0.0) -> tuple[Any, list[int]]:
    """torch pads evenly by itself, which is quicker. Gives the input, and the padding that is left to it."""
    if all(before == after for before, after in sides):
        return x, [before for before, _ in sides]
    return F.pad(x, [side for pair in reversed(sides) for side in pair], value=value), [0] * len(sides)


def _conv(
    x: Any, weight: Any, strides: Any, pad_type: str, dilations: Any, groups: int, pad: Any = None, bias: Any = None
) -> Any:
    spans = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilations)]
    x, padding = _padded(x, _sides(x, spans, strides, pad_type, pad))
    return getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, strides, padding, dilations, groups)


def _conv_transpose(x: Any, weight: Any, strides: Any, pad_type: str, dilations: Any, groups: int, **rest: Any) -> Any:
    full = getattr(F, f"conv_transpose{x.ndim - 2}d")(x, weight, None, strides, 0, 0, groups, dilations)
    pad = rest["pad"] if pad_type == "custom" else [0, 0] * len(strides)
    natural = [size - before - after for size, before, after in zip(full.shape[2:], pad[::2], pad[1::2])]
    sizes = rest["output_shape"][2:] if "output_shape" in rest else natural
    crops = [(-before, size + before - whole) for whole, before, size in zip(full.shape[2:], pad[::2], sizes)]
    result = F.pad(full, [side for pair in reversed(crops) for side in pair])
    return result + rest["bias"].reshape(-1, *[1] * len(strides)) if "bias" in rest else result


def _max_pool(x: Any, kernel_sizes: Any, strides: Any, pad_type: str, pad: Any = None, ceil_mode: bool = False) -> Any:
    x, padding = _padded(x, _sides(x, kernel_sizes, strides, pad_type, pad), -math.inf)
    return getattr(F, f"max_pool{x.ndim - 2}d")(x, kernel_sizes, strides, padding, ceil_mode=ceil_mode)


def _avg_pool(x: Any, kernel_sizes: Any, strides: Any, pad_type: str, pad: Any = None, **rest: Any) -> Any:
    x, padding = _padded(x, _sides(x, kernel_sizes, strides, pad_type, pad))
    how = rest.get("ceil_mode", False), not rest.get("exclude_padding_from_average")
    return getattr(F, f"avg_pool{x.ndim - 2}d")(x, kernel_sizes, strides, padding, *how)


def _resized(x: Any, size: Any, mode: str, aligned: bool | None = None) -> Any:
    planes = F.interpolate(x.reshape(1, -1, *x.shape[-2:]), size, mode=mode, align_corners=aligned)
    return planes.reshape(*x.shape[:-2], *size)


def _scaled(x: Any, scale_factor_height: float, scale_factor_width: float, **_: Any) -> list[int]:
    return [int(x.shape[-2] * scale_factor_height), int(x.shape[-1] * scale_factor_width)]


def _resize_bilinear(x: Any, target_size_height: int, target_size_width: int, sampling_mode: str) -> Any:
    aligned = {"STRICT_ALIGN_CORNERS": True, "ALIGN_CORNERS": True, "UNALIGN_CORNERS": False}[sampling_mode]
    return _resized(x, [target_size_height, target_size_width], "bilinear", aligned)


def _resample(x: Any, coordinates: Any, sampling_mode: str, padding_mode: str, align_corners: bool, **_: Any) -> Any:
    return F.grid_sample(x, coordinates, sampling_mode, padding_mode.replace("constant", "zeros"), align_corners)


KERNELS: dict[str, Callable[..., Any]] = {
    "avg_pool": _avg_pool,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "crop": lambda x, crop_height, crop_width: F.pad(x, [-side for side in (*crop_width, *crop_height)]),
    "max_pool": _max_pool,
    "pixel_shuffle": lambda x, upscale_factor: F.pixel_shuffle(x, upscale_factor),
    "pixel_unshuffle": lambda x, downscale_factor: F.pixel_unshuffle(x, downscale_factor),
    "resample": _resample,
    "resize_bilinear": _resize_bilinear,
    "resize_nearest_neighbor": lambda x, target_size_height, target_size_width: _resized(
        x, [target_size_height, target_size_width], "nearest"
    ),
    "sliding_windows": lambda x, axis, size, stride: x.unfold(axis, size, stride).movedim(-1, axis % x.ndim + 1),
    "upsample_bilinear": lambda x, align_corners, **scales: _resized(
        x, _scaled(x, **scales), "bilinear", align_corners
    ),
    "upsample_nearest_neighbor": lambda x, **scales: _resized(x, _scaled(x, **scales), "nearest"),
}
