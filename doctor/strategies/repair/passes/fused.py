"""ONNX Runtime's fused ops in standard ONNX. Each function gets the node's inputs and gives its outputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from doctor.models.graphs.editor import Builder, CannotRewrite

Value = ir.Value
Maybe = Value | None
Rewrite = Callable[..., Sequence[Value]]


def _first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _gelu(b: Builder, x: Value) -> Value:
    return b.Mul(b.Mul(x, 0.5), b.Add(b.Erf(b.Mul(x, math.sqrt(0.5))), 1.0))


def _gelu_tanh(b: Builder, x: Value) -> Value:
    inner = b.Mul(x, b.Add(b.Mul(b.Mul(x, x), 0.044715 * math.sqrt(2 / math.pi)), math.sqrt(2 / math.pi)))
    return b.Mul(b.Mul(x, 0.5), b.Add(b.Tanh(inner), 1.0))


def nhwc_conv(b: Builder, x: Value, w: Value, bias: Maybe = None, **given: Any) -> list[Value]:
    """The weights are [M, kH, kW, C/group], whatever the schema's text says."""
    rank = b.editor.rank(w) or b.editor.rank(x) or len(given.get("kernel_shape", "hw")) + 2
    y = b.Conv(b.Transpose(x, perm=_first(rank)), b.Transpose(w, perm=_first(rank)), *filter(None, [bias]), **given)
    return [b.Transpose(y, perm=_last(rank))]


def group_norm(b: Builder, x: Value, gamma: Value, beta: Value, **given: Any) -> list[Value]:
    groups, channels_last = given["groups"], given.get("channels_last", 1)
    planar = b.Transpose(x, perm=_first(4)) if channels_last else x
    grouped = b.Reshape(planar, [0, groups, -1])
    normal = b.InstanceNormalization(grouped, [1.0] * groups, [0.0] * groups, epsilon=given.get("epsilon", 1e-5))
    y = b.Reshape(normal, b.Shape(planar))
    scale, shift = (b.Reshape(b.cast(value), [-1] if channels_last else [-1, 1, 1]) for value in (gamma, beta))
    y = b.Add(b.Mul(b.Transpose(y, perm=_last(4)) if channels_last else y, scale), shift)
    return [b.Mul(y, b.Sigmoid(y)) if given.get("activation") else y]


def skip_group_norm(
    b: Builder, x: Value, gamma: Value, beta: Value, skip: Value, bias: Maybe = None, **given: Any
) -> list[Value]:
    channels_last = given.get("channels_last", 1)
    if b.editor.rank(skip) == 2:
        skip = b.Reshape(skip, [0, 1, 1, -1] if channels_last else [0, -1, 1, 1])
    total = b.plus(x, skip, bias if channels_last or bias is None else b.Reshape(bias, [-1, 1, 1]))
    return [*group_norm(b, total, gamma, beta, **given), total]


def bias_split_gelu(b: Builder, x: Value, bias: Value) -> list[Value]:
    halves = {"num_outputs": 2} if b.editor.opset >= 18 else {}
    left, right = b.Split(b.Add(x, bias), axis=-1, outputs=2, **halves)
    return [b.Mul(left, _gelu(b, right))]


def skip_layer_norm(
    b: Builder, x: Value, skip: Value, gamma: Value, beta: Maybe = None, bias: Maybe = None, epsilon: float = 1e-12
) -> list[Value]:
    total = b.plus(x, skip, bias)
    wanted = any(value.uses() or value.is_graph_output() for value in b.node.outputs[1:3])
    if b.editor.opset >= 17 and not wanted:
        y = b.LayerNormalization(total, gamma, *filter(None, [beta]), epsilon=epsilon)
        return [y, None, None, total]  # type: ignore[list-item]
    wide = b.cast(total, "float32")  # the statistics are float32 in every precision
    mean = b.mean(wide)
    centred = b.Sub(wide, mean)
    inverse = b.Reciprocal(b.Sqrt(b.Add(b.mean(b.Mul(centred, centred)), b.const(epsilon, "float32"))))
    return [b.plus(b.Mul(b.cast(b.Mul(centred, inverse)), gamma), beta), mean, inverse, total]


def _with_heads(b: Builder, query: Value, key: Maybe, value: Maybe, bias: Maybe, heads: int) -> list[Any]:
    """Query, key and value as [batch, heads, positions, size], with their biases added."""
    if key is None:
        parts = [b.Gather(query, part, axis=3) for part in range(3)]
    elif value is None:
        parts = [b.Reshape(query, [0, 0, heads, -1]), *(b.Gather(key, part, axis=3) for part in range(2))]
    else:
        flat = (query,) if b.editor.rank(key) == 4 else (query, key, value)
        parts = [b.Reshape(part, [0, 0, heads, -1]) for part in flat]
    start = b.const([0], "int64") if bias else None
    for position, part in enumerate(parts if bias else ()):
        end = b.Add(start, b.Mul(b.size(part, 3), heads))
        parts[position], start = b.Add(part, b.Reshape(b.Slice(bias, start, end), [heads, -1])), end
    turned = [b.Transpose(part, perm=[0, 2, 1, 3]) for part in parts]
    return turned if len(turned) == 3 else [*turned, key, value]


def _positions(b: Builder, count: Value) -> Value:
    return b.Range(0, b.Reshape(count, b.const([], "int64")), 1)


def _kept_keys(b: Builder, mask: Value, q: Value, k: Value) -> Value:
    """[batch, 1, 1 or queries, keys]. A mask of one axis starts with each row's length."""
    rank, mask = b.editor.rank(mask), b.cast(mask, "int64")
    if rank is None:
        raise CannotRewrite("the rank of its key_padding_mask is not known")
    if rank == 1:
        lengths = b.Reshape(b.Slice(mask, [0], b.size(q, 0)), [-1, 1, 1, 1])
        return b.Less(_positions(b, b.size(k, 2)), lengths)
    return b.Greater(b.Reshape(mask, b.Concat(b.size(q, 0), [1, -1], b.size(k, 2), axis=0)), 0)


def multi_head_attention(b: Builder, *inputs: Maybe, **given: Any) -> list[Value]:
    query, key, value, bias, mask, added, past_key, past_value, *sharing = [*inputs, *[None] * 8][: max(len(inputs), 8)]
    if any(sharing):
        raise CannotRewrite("it shares its cache's buffer, which standard ops cannot do")
    assert query
    q, k, v = _with_heads(b, query, key, value, bias, given["num_heads"])
    if past_key and past_value:
        k, v = b.Concat(past_key, k, axis=2), b.Concat(past_value, v, axis=2)
    # The query is scaled before the product, which in float16 could overflow.
    scaled = b.Mul(q, float(given["scale"])) if given.get("scale") else b.Div(q, b.Sqrt(b.cast(b.size(q, 3))))
    scores = b.plus(b.MatMul(scaled, b.Transpose(k, perm=[0, 1, 3, 2])), added)
    if mask:
        fill = max(given.get("mask_filter_value", -10000.0), -60000.0 if b.dtype == "float16" else -math.inf)
        scores = b.Add(scores, b.Where(_kept_keys(b, mask, q, k), 0.0, float(fill)))
    if given.get("unidirectional"):
        latest = b.Add(b.Reshape(_positions(b, b.size(q, 2)), [-1, 1]), b.Sub(b.size(k, 2), b.size(q, 2)))
        scores = b.Where(b.Greater(_positions(b, b.size(k, 2)), latest), -math.inf, scores)
    mixed = b.MatMul(b.Softmax(scores, axis=3), v)
    present = [b.Identity(part) for part in (k, v)[: len(b.node.outputs) - 1]]
    return [b.Reshape(b.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1]), *present]


REWRITES: dict[str, Rewrite] = {
    "NhwcConv": nhwc_conv,
    "GroupNorm": group_norm,
    "SkipGroupNorm": skip_group_norm,
    "BiasSplitGelu": bias_split_gelu,
    "BiasAdd": lambda b, x, bias, skip=None: [b.plus(x, bias, skip)],
    "SkipLayerNormalization": skip_layer_norm,
    "MultiHeadAttention": multi_head_attention,
    "Gelu": lambda b, x: [_gelu(b, x)],
    "BiasGelu": lambda b, x, bias: [_gelu(b, b.Add(x, bias))],
    "FastGelu": lambda b, x, bias=None: [_gelu_tanh(b, b.plus(x, bias))],
    "QuickGelu": lambda b, x, alpha=1.702: [b.Mul(x, b.Sigmoid(b.Mul(x, alpha)))],
}
