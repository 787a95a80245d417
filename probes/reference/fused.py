"""ONNX Runtime's fused ops with all their attributes and optional inputs, by op type.

Each takes the node's inputs (None where one is omitted) and attributes, and gives all its outputs.
"""

from __future__ import annotations

from typing import Any, Callable, Optional

import numpy as np

from probes.reference import layers
from probes.reference.windows import conv

Maybe = Optional[np.ndarray]


def _plus(x: np.ndarray, *others: Maybe) -> np.ndarray:
    return sum((other for other in others if other is not None), x)


def _same_pads(x: np.ndarray, w: np.ndarray, strides: list[int], dilations: list[int], upper: bool) -> list[int]:
    totals = [
        max((-(-size // stride) - 1) * stride + (kernel - 1) * gap + 1 - size, 0)
        for size, kernel, stride, gap in zip(x.shape[2:], w.shape[2:], strides, dilations)
    ]
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return small + large if upper else large + small


def nhwc_conv(x: np.ndarray, w: np.ndarray, b: Maybe = None, **given: Any) -> tuple[np.ndarray, ...]:
    x, w = np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1)
    strides, dilations = (given.get(name, [1] * (x.ndim - 2)) for name in ("strides", "dilations"))
    mode = given.get("auto_pad", b"NOTSET")
    pads = given.get("pads", 0)
    if mode.startswith(b"SAME"):
        pads = _same_pads(x, w, strides, dilations, mode == b"SAME_UPPER")
    return (np.moveaxis(conv(x, w, b, given.get("group", 1), stride=strides, pad=pads, dilation=dilations), 1, -1),)


def group_norm(x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, **given: Any) -> tuple[np.ndarray, ...]:
    channels = -1 if given.get("channels_last", 1) else 1
    y = layers.group_norm(np.moveaxis(x, channels, 1), gamma, beta, given["groups"], given.get("epsilon", 1e-5))
    return (np.moveaxis(y * layers.sigmoid(y) if given.get("activation") else y, 1, channels),)


def skip_group_norm(
    x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, skip: np.ndarray, bias: Maybe = None, **given: Any
) -> tuple[np.ndarray, ...]:
    channels = -1 if given.get("channels_last", 1) else 1
    added = skip[:, None, None] if skip.ndim == 2 else np.moveaxis(skip, channels, -1)
    total = np.moveaxis(_plus(np.moveaxis(x, channels, -1), added, bias), -1, channels)
    return (*group_norm(total, gamma, beta, **given), total)


def bias_split_gelu(x: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, ...]:
    left, right = np.split(x + bias, 2, axis=-1)
    return (left * layers.gelu(right),)


def skip_layer_norm(
    x: np.ndarray, skip: np.ndarray, gamma: np.ndarray, beta: Maybe = None, bias: Maybe = None, epsilon: float = 1e-12
) -> tuple[np.ndarray, ...]:
    total = _plus(x, skip, bias)
    inverse = 1 / np.sqrt(total.var(-1, keepdims=True) + epsilon)
    return _plus(layers.standardize(total, epsilon) * gamma, beta), total.mean(-1, keepdims=True), inverse, total


def _padding_bias(mask: np.ndarray, batch: int, keys: int, fill: float) -> np.ndarray:
    """A mask of one axis starts with each row's length; the others hold 1 for a key to keep."""
    keep = np.arange(keys) < mask[:batch, None] if mask.ndim == 1 else mask > 0
    return np.where(keep.reshape(batch, 1, -1, keys), 0.0, fill)


def multi_head_attention(*inputs: Maybe, **given: Any) -> tuple[np.ndarray, ...]:
    query, key, value, bias, mask, added, past_key, past_value = [*inputs, *[None] * 8][:8]
    assert query is not None
    heads = given["num_heads"]
    if key is None:
        parts = list(query.transpose(3, 0, 2, 1, 4))
    elif value is None:
        parts = [layers.split_heads(query, heads), *key.transpose(3, 0, 2, 1, 4)]
    else:
        parts = [part if part.ndim == 4 else layers.split_heads(part, heads) for part in (query, key, value)]
    if bias is not None:
        pieces = np.split(bias, np.cumsum([heads * part.shape[-1] for part in parts[:2]]))
        ready = key is not None and key.ndim == 4  # keys and values that come with heads have their bias
        parts = [
            part if ready and position else part + pieces[position].reshape(heads, 1, -1)
            for position, part in enumerate(parts)
        ]
    q, k, v = parts
    if past_key is not None and past_value is not None:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    padding = (
        None if mask is None else _padding_bias(mask, len(q), k.shape[2], given.get("mask_filter_value", -10000.0))
    )
    causal = layers.causal_bias(q.shape[2], k.shape[2]) if given.get("unidirectional") else None
    mixed = layers.attention(q, k, v, _plus(np.zeros(()), padding, added, causal), given.get("scale"))
    return layers.merge_heads(mixed), k, v


FUSED: dict[str, Callable[..., tuple[np.ndarray, ...]]] = {
    "NhwcConv": nhwc_conv,
    "GroupNorm": group_norm,
    "SkipGroupNorm": skip_group_norm,
    "BiasSplitGelu": bias_split_gelu,
    "BiasAdd": lambda x, bias, skip=None: (_plus(x, bias, skip),),
    "SkipLayerNormalization": skip_layer_norm,
    "MultiHeadAttention": multi_head_attention,
    "Gelu": lambda x: (layers.gelu(x),),
    "BiasGelu": lambda x, bias: (layers.gelu(x + bias),),
    "FastGelu": lambda x, bias=None: (layers.gelu_tanh(_plus(x, bias)),),
    "QuickGelu": lambda x, alpha=1.702: (x * layers.sigmoid(alpha * x),),
}
