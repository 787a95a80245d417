"""Activations, normalization and attention."""

from __future__ import annotations

import math

import numpy as np

from probes.reference.windows import per_channel

erf = np.vectorize(math.erf, otypes=[np.float64])
lgamma = np.vectorize(math.lgamma, otypes=[np.float64])


def erfinv(y: np.ndarray) -> np.ndarray:
    """Newton's method, which converges from zero because erf is concave on either side."""
    x = np.zeros_like(y)
    for _ in range(12):
        x -= (erf(x) - y) * math.sqrt(math.pi) / 2 * np.exp(x * x)
    return x


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 * (1 + np.tanh(x / 2))


def softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0)


def gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def gelu_tanh(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def log_softmax(x: np.ndarray) -> np.ndarray:
    return np.log(softmax(x))


def standardize(x: np.ndarray, epsilon: float = 1e-5) -> np.ndarray:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


def rms_norm(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w


def group_norm(x: np.ndarray, w: np.ndarray, b: np.ndarray, groups: int, epsilon: float = 1e-5) -> np.ndarray:
    normal = standardize(x.reshape(len(x), groups, -1), epsilon).reshape(x.shape)
    return normal * per_channel(w, x) + per_channel(b, x)


def batch_norm(x: np.ndarray, w: np.ndarray, b: np.ndarray, mean: np.ndarray, var: np.ndarray) -> np.ndarray:
    return (x - per_channel(mean, x)) * per_channel(w / np.sqrt(var + 1e-5), x) + per_channel(b, x)


def local_response_norm(x: np.ndarray, alpha: float) -> np.ndarray:
    """Over three neighbouring channels, with beta 0.75 and bias 1."""
    squares = np.pad(x * x, [(0, 0), (1, 1), (0, 0), (0, 0)])
    return x / (1 + alpha / 3 * (squares[:, :-2] + squares[:, 1:-1] + squares[:, 2:])) ** 0.75


def attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: np.ndarray | float = 0.0, scale: float | None = None
) -> np.ndarray:
    """On [batch, heads, positions, size]."""
    return softmax(q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5) + bias) @ v


def causal_bias(queries: int, keys: int) -> np.ndarray:
    return np.triu(np.full((queries, keys), -np.inf), 1 + keys - queries)


def split_heads(x: np.ndarray, heads: int) -> np.ndarray:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def merge_heads(x: np.ndarray) -> np.ndarray:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def multi_head_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, heads: int) -> np.ndarray:
    """On [batch, positions, heads * size]."""
    return merge_heads(attention(split_heads(q, heads), split_heads(k, heads), split_heads(v, heads)))


def rotary(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    left, right = np.split(x, 2, axis=-1)
    return np.concatenate([left * cos - right * sin, right * cos + left * sin], axis=-1)
