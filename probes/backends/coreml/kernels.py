"""The ops of an ML program in torch. Floats are float32 and integers int64, whatever the program says."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import numpy as np
import torch
from torch.nn import functional as F

from probes.backends.coreml import windows

#: A kernel gets these parameters as tensors, and all others as Python values.
TENSORS = frozenset(
    (
        *("x", "y", "a", "b", "cond", "values", "indices", "data", "update", "updates", "coordinates", "ref_tensor"),
        *("weight", "bias", "gamma", "beta", "mean", "variance", "query", "key", "value", "attn_mask"),
        *("initial_h", "initial_c", "weight_ih", "weight_hh", "weight_ih_back", "weight_hh_back", "bias_back"),
    )
)


def tensor(values: Any) -> torch.Tensor:
    array = np.asarray(values)
    return torch.from_numpy(array.astype({"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64)))


def _cast(x: Any, dtype: str) -> Any:
    """Narrow integers wrap, as they would in Core ML."""
    return x.float() if dtype.startswith("fp") else tensor(x.numpy().astype(dtype))


def _reshape(x: Any, shape: Any) -> Any:
    """A 0 copies a size, counted from the right."""
    return x.reshape([size or (x.shape[axis] if x.numel() else 0) for axis, size in enumerate(shape, -len(shape))])


def _expand_dims(x: Any, axes: Any) -> Any:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _index(begin: Any, end: Any, stride: Any = None, **masks: Any) -> tuple[Any, ...]:
    def masked(name: str, axis: int) -> bool:
        return bool(masks.get(f"{name}_mask") and masks[f"{name}_mask"][axis])

    def along(axis: int) -> Any:
        first, last = (None if masked(name, axis) else at[axis] for name, at in (("begin", begin), ("end", end)))
        return (first or 0) if masked("squeeze", axis) else slice(first, last, stride[axis] if stride else 1)

    return tuple(map(along, range(len(begin))))


def _slice(x: Any, **bounds: Any) -> Any:
    """In numpy, which can step backwards."""
    return torch.from_numpy(np.array(x.numpy()[_index(**bounds)]))


def _slice_update(x: Any, update: Any, **bounds: Any) -> Any:
    result = x.numpy().copy()
    result[_index(**bounds)] = update.numpy()
    return torch.from_numpy(result)


def _concat(values: Any, axis: int, interleave: bool = False) -> Any:
    values = [torch.atleast_1d(value) for value in values]
    axis %= values[0].ndim
    return torch.stack(values, axis + 1).flatten(axis, axis + 1) if interleave else torch.cat(values, axis)


def _gather(x: Any, indices: Any, axis: int = 0, batch_dims: int = 0, **_: Any) -> Any:
    axis %= x.ndim
    if batch_dims:
        return torch.stack([_gather(*pair, axis - 1, batch_dims - 1) for pair in zip(x, indices)])
    return x[(slice(None),) * axis + (indices,)]


def _gather_nd(x: Any, indices: Any, batch_dims: int = 0, **_: Any) -> Any:
    if batch_dims:
        return torch.stack([_gather_nd(*pair, batch_dims - 1) for pair in zip(x, indices)])
    return x[indices.unbind(-1)]


def _scatter_along_axis(data: Any, indices: Any, updates: Any, axis: int, mode: str, **_: Any) -> Any:
    if mode == "update":
        return data.scatter(axis, indices, updates)
    return data.scatter_reduce(
        axis, indices, updates, {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[mode]
    )


def _scatter_nd(data: Any, indices: Any, updates: Any, mode: str, **_: Any) -> Any:
    return data.index_put(indices.unbind(-1), updates, accumulate={"update": False, "add": True}[mode])


def _scatter(data: Any, indices: Any, updates: Any, axis: int, mode: str, **_: Any) -> Any:
    return _scatter_nd(data.movedim(axis, 0), indices[:, None], updates.movedim(axis, 0), mode).movedim(0, axis)


def _matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Any:
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)


def _affine(x: Any, gamma: Any, beta: Any, shape: Any) -> Any:
    x = x if gamma is None else x * gamma.reshape(shape)
    return x if beta is None else x + beta.reshape(shape)


def _layer_norm(x: Any, axes: Any, epsilon: float, gamma: Any = None, beta: Any = None) -> Any:
    axes = sorted(axis % x.ndim for axis in axes)
    last = list(range(-len(axes), 0))
    moved = x.movedim(axes, last)
    return F.layer_norm(moved, moved.shape[-len(axes) :], gamma, beta, epsilon).movedim(last, axes)


def _instance_norm(x: Any, epsilon: float, gamma: Any = None, beta: Any = None) -> Any:
    return _affine(F.layer_norm(x, x.shape[2:], eps=epsilon), gamma, beta, (-1, *[1] * (x.ndim - 2)))


def _batch_norm(x: Any, mean: Any, variance: Any, epsilon: float, gamma: Any = None, beta: Any = None) -> Any:
    return F.batch_norm(x, mean, variance, gamma, beta, eps=epsilon)


def _pad(x: Any, pad: Any, mode: str = "constant", constant_val: float = 0.0) -> Any:
    pairs = list(zip(pad[::2], pad[1::2]))
    if mode == "constant":
        return F.pad(x, [side for pair in reversed(pairs) for side in pair], value=constant_val)
    widths = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    return torch.from_numpy(np.pad(x.numpy(), widths, "reflect" if mode == "reflect" else "edge"))


def _cumsum(x: Any, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Any:
    sums = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return sums - x if exclusive else sums


def _band_part(x: Any, lower: int = -1, upper: int = -1) -> Any:
    x = x if lower < 0 else x.triu(-lower)
    return x if upper < 0 else x.tril(upper)


def _lstm(x: Any, initial_h: Any, initial_c: Any, direction: str, output_sequence: bool, **given: Any) -> Any:
    """The gates are in the order input, forget, output, cell."""

    def one_way(suffix: str, backwards: bool, h: Any, c: Any) -> tuple[Any, Any, Any]:
        steps = []
        for step in F.linear(x.flip(0) if backwards else x, given[f"weight_ih{suffix}"], given.get(f"bias{suffix}")):
            keep, forget, show, cell = (step + F.linear(h, given[f"weight_hh{suffix}"])).chunk(4, -1)
            c = forget.sigmoid() * c + keep.sigmoid() * cell.tanh()
            h = show.sigmoid() * c.tanh()
            steps.append(h)
        return torch.stack(steps[::-1] if backwards else steps) if output_sequence else h[None], h, c

    ways = [("", False), ("_back", True)] if direction == "bidirectional" else [("", direction == "reverse")]
    states = zip(ways, initial_h.chunk(len(ways), -1), initial_c.chunk(len(ways), -1))
    return tuple(torch.cat(parts, -1) for parts in zip(*(one_way(*way, h, c) for way, h, c in states)))


def _rnn(x: Any, initial_h: Any, weight_ih: Any, weight_hh: Any, activation: str, bias: Any = None, **_: Any) -> Any:
    steps = [initial_h]
    for step in F.linear(x, weight_ih, bias):
        steps.append(getattr(torch, activation.lower())(step + F.linear(steps[-1], weight_hh)))
    return torch.stack(steps[1:]), steps[-1]


def _reduction(function: Any) -> Callable[..., Any]:
    def reduce(x: Any, axes: Any = None, keep_dims: bool = False) -> Any:
        return function(x, dim=tuple(range(x.ndim) if axes is None else axes), keepdim=keep_dims)

    return reduce


def _unary(function: Any) -> Callable[..., Any]:
    return lambda x: function(x)


def _binary(function: Any) -> Callable[..., Any]:
    return lambda x, y: function(x, y)


_UNARY = {
    **{
        name: getattr(torch, name)
        for name in (
            *("abs", "acos", "asin", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp", "exp2", "floor", "relu"),
            *("logical_not", "round", "sigmoid", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh"),
        )
    },
    **{name: getattr(F, name) for name in ("relu6", "silu", "softplus", "softsign")},
    "identity": lambda x: x,
    "non_zero": torch.nonzero,
    "shape": lambda x: torch.tensor(x.shape),
}
_BINARY = {
    **{
        name: getattr(torch, name)
        for name in (
            *("add", "sub", "mul", "pow", "maximum", "minimum", "not_equal", "greater", "greater_equal", "less"),
            *("less_equal", "logical_and", "logical_or", "logical_xor"),
        )
    },
    "equal": torch.eq,
    "floor_div": torch.floor_divide,
    "mod": torch.remainder,
    "real_div": lambda x, y: (x / y).to(x.dtype),
}
_REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "log_sum_exp": torch.logsumexp,
    "l1_norm": partial(torch.linalg.vector_norm, ord=1),
    "l2_norm": torch.linalg.vector_norm,
    "sum_square": lambda x, **how: x.square().sum(**how),
}
KERNELS: dict[str, Callable[..., Any]] = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **{f"reduce_{name}": _reduction(function) for name, function in _REDUCTIONS.items()},
    **windows.KERNELS,
    "argsort": lambda x, axis, ascending: x.argsort(axis, not ascending),
    "band_part": _band_part,
    "batch_norm": _batch_norm,
    "cast": _cast,
    "clamped_relu": lambda x, alpha, beta: F.leaky_relu(x, alpha).minimum(beta),
    "clip": lambda x, alpha, beta: x.clamp(alpha, beta.item()),
    "concat": _concat,
    "cumsum": _cumsum,
    "einsum": lambda values, equation: torch.einsum(equation, *values),
    "elu": lambda x, alpha: F.elu(x, alpha),
    "expand_dims": _expand_dims,
    "fill": lambda shape, value: value.expand(shape).clone(),
    "fill_like": lambda ref_tensor, value: value.expand(ref_tensor.shape).clone(),
    "gather": _gather,
    "gather_along_axis": lambda x, indices, axis, **_: x.gather(axis, indices % x.shape[axis]),
    "gather_nd": _gather_nd,
    "gelu": lambda x, mode="EXACT": (
        x * torch.sigmoid(1.702 * x)
        if mode.startswith("SIGMOID")
        else F.gelu(x, approximate="none" if mode == "EXACT" else "tanh")
    ),
    "instance_norm": _instance_norm,
    "inverse": lambda x, epsilon: 1 / (x + epsilon),
    "l2_norm": lambda x, epsilon: x / (x.square().sum((-3, -2, -1), keepdim=True) + epsilon).sqrt(),
    "layer_norm": _layer_norm,
    "leaky_relu": lambda x, alpha: F.leaky_relu(x, alpha),
    "linear": lambda x, weight, bias=None: F.linear(x, weight, bias),
    "linear_activation": lambda x, alpha, beta=0.0: alpha * x + beta,
    "local_response_norm": lambda x, size, alpha, beta, k: F.local_response_norm(x, size, alpha, beta, k),
    "log": lambda x, epsilon: (x + epsilon).log(),
    "lstm": _lstm,
    "matmul": _matmul,
    "one_hot": lambda indices, one_hot_vector_size, axis, on_value, off_value: torch.where(
        F.one_hot(indices, one_hot_vector_size) > 0, on_value, off_value
    ).movedim(-1, axis),
    "pad": _pad,
    "prelu": lambda x, alpha: F.prelu(x, tensor(alpha)),
    "range_1d": lambda start, end, step: torch.arange(start, end, step),
    "reduce_argmax": lambda x, axis, keep_dims, **_: x.argmax(axis, keep_dims),
    "reduce_argmin": lambda x, axis, keep_dims, **_: x.argmin(axis, keep_dims),
    "reshape": _reshape,
    "reverse": lambda x, axes=None: x.flip(axes or list(range(x.ndim))),
    "rnn": _rnn,
    "rsqrt": lambda x, epsilon: (x + epsilon).rsqrt(),
    "scaled_dot_product_attention": lambda query, key, value, attn_mask=None: F.scaled_dot_product_attention(
        query, key, value, attn_mask
    ),
    "scaled_tanh": lambda x, alpha, beta: alpha * (beta * x).tanh(),
    "scatter": _scatter,
    "scatter_along_axis": _scatter_along_axis,
    "scatter_nd": _scatter_nd,
    "select": lambda cond, a, b: torch.where(cond.bool(), a, b),
    "sigmoid_hard": lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "slice_by_index": _slice,
    "slice_update": _slice_update,
    "softmax": lambda x, axis: x.softmax(axis),
    "split": lambda x, axis, num_splits=None, split_sizes=None: x.split(
        split_sizes or x.shape[axis] // num_splits, axis
    ),
    "squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(tuple(axes)),
    "stack": lambda values, axis: torch.stack(values, axis),
    "threshold": lambda x, alpha: x.clamp(min=alpha),
    "thresholded_relu": lambda x, alpha: x * (x >= alpha),
    "tile": lambda x, reps: x.repeat(reps),
    "topk": lambda x, k, axis, ascending, **_: tuple(x.topk(k, axis, not ascending)),
    "transpose": lambda x, perm: x.permute(perm),
}
