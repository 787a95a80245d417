"""The com.microsoft ops that ONNX Runtime's optimizers write. Several have only a CUDA kernel."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from probes.ops.record import Form, Input, Op, data, index, weight
from probes.reference import layers
from probes.reference.windows import conv

_DTYPES = ("float32", "float16", "bfloat16")
_STANDARD = "standard ONNX ops"
_BIASED = {"x": data(1, 3, 8), "b": weight(8)}
_RESIDUAL = {"x": data(1, 3, 8), "skip": data(1, 3, 8), "w": weight(8)}
_AFFINE = {"w": weight(8, dtype="float32"), "b": weight(8, dtype="float32")}
_FIRST, _LAST = "perm=[0, 3, 1, 2]", "perm=[0, 2, 3, 1]"


def _first(x: np.ndarray) -> np.ndarray:
    return np.moveaxis(x, -1, 1)


def _nhwc_group_norm(x: np.ndarray, w: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.moveaxis(layers.group_norm(_first(x), w, b, 2), 1, -1)


def _standard_group_norm(x: str) -> str:
    normal = f"InstanceNormalization(Reshape(Transpose({x}, {_FIRST}), [1, 2, -1]), [1.0, 1.0], [0.0, 0.0])"
    return f"Add(Mul(Transpose(Reshape({normal}, [1, 8, 2, 2]), {_LAST}), CastLike(w, x)), CastLike(b, x))"


def _standard_gelu(x: str) -> str:
    return f"Mul(Mul(g := {x}, 0.5), Add(Erf(Div(g, 1.4142135623730951)), 1.0))"


def _standard_attention(q: str, k: str, v: str) -> str:
    """Of three [1, 3, 2, 8] tensors."""
    scores = f"Mul(MatMul(Transpose({q}, perm=[0, 2, 1, 3]), Transpose({k}, {_LAST})), 8 ** -0.5)"
    heads = f"MatMul(Softmax({scores}), Transpose({v}, perm=[0, 2, 1, 3]))"
    return f"Reshape(Transpose({heads}, perm=[0, 2, 1, 3]), [1, 3, 16])"


def _projected_attention(x: np.ndarray, w: np.ndarray, b: np.ndarray) -> np.ndarray:
    q, k, v = (layers.split_heads(part, 2) for part in np.split(x @ w + b, 3, -1))
    return layers.merge_heads(layers.attention(q, k, v))


def _fused(
    name: str,
    inputs: dict[str, Input],
    reference: Callable[..., Any],
    node: str,
    standard: str | None = None,
    **more: Any,
) -> Op:
    return Op(
        name,
        inputs,
        reference,
        onnx=f"ms.{node}",
        dtypes=_DTYPES,
        rewrite=Form(_STANDARD, onnx=standard) if standard else None,
        **more,
    )


OPS = [
    _fused(
        "nhwc_conv",
        {"x": data(1, 4, 4, 2), "w": weight(3, 3, 3, 2), "b": weight(3)},
        lambda x, w, b: np.moveaxis(conv(_first(x), _first(w), b), 1, -1),
        "NhwcConv(x, w, b)",
        f"Transpose(Conv(Transpose(x, {_FIRST}), Transpose(w, {_FIRST}), b), {_LAST})",
        needs_gpu=True,
    ),
    _fused(
        "nhwc_group_norm",
        {"x": data(1, 2, 2, 8), **_AFFINE},
        _nhwc_group_norm,
        "GroupNorm(x, w, b, groups=2, activation=0)",
        _standard_group_norm("x"),
        needs_gpu=True,
        free_axes=(0,),
    ),
    _fused(
        "skip_group_norm",
        {"x": data(1, 2, 2, 8), **_AFFINE, "skip": data(1, 2, 2, 8)},
        lambda x, w, b, skip: _nhwc_group_norm(x + skip, w, b),
        "SkipGroupNorm(x, w, b, skip, groups=2, activation=0)",
        _standard_group_norm("Add(x, skip)"),
        needs_gpu=True,
        free_axes=(0,),
    ),
    # The CUDA kernels of these two take only the widths that Stable Diffusion has.
    _fused(
        "bias_split_gelu",
        {"x": data(1, 1, 2560), "b": weight(2560)},
        lambda x, b: (x + b)[..., :1280] * layers.gelu((x + b)[..., 1280:]),
        "BiasSplitGelu(x, b)",
        f"Mul((h := Split(Add(x, b), axis=2, outputs=2))[0], {_standard_gelu('h[1]')})",
        needs_gpu=True,
        free_axes=(0,),
    ),
    _fused(
        "bias_add",
        {"x": data(1, 1, 320), "b": weight(320), "skip": data(1, 1, 320)},
        lambda x, b, skip: x + b + skip,
        "BiasAdd(x, b, skip)",
        "Add(Add(x, b), skip)",
        needs_gpu=True,
        free_axes=(0,),
    ),
    _fused(
        "multi_head_attention",
        {name: data(1, 3, 16) for name in "qkv"},
        lambda q, k, v: layers.multi_head_attention(q, k, v, 2),
        "MultiHeadAttention(q, k, v, num_heads=2)",
        _standard_attention(*(f"Reshape({name}, [1, 3, 2, 8])" for name in "qkv")),
    ),
    _fused(
        "packed_qkv_attention",
        {"x": data(1, 3, 2, 3, 8)},
        lambda x: layers.merge_heads(layers.attention(*x.transpose(3, 0, 2, 1, 4))),
        "MultiHeadAttention(x, num_heads=2)",
        _standard_attention(*(f"Gather(x, {part}, axis=3)" for part in range(3))),
        needs_gpu=True,
    ),
    _fused(
        "projected_attention",
        {"x": data(1, 3, 4, low=-1, high=1), "w": weight(4, 12), "b": weight(12)},
        _projected_attention,
        "Attention(x, w, b, num_heads=2)",
    ),
    _fused(
        "skip_layer_norm",
        {**_RESIDUAL, "b": weight(8)},
        lambda x, skip, w, b: layers.standardize(x + skip) * w + b,
        "SkipLayerNormalization(x, skip, w, b, epsilon=1e-5)",
        "LayerNormalization(Add(x, skip), w, b)",
    ),
    _fused(
        "skip_rms_norm",
        _RESIDUAL,
        lambda x, skip, w: layers.rms_norm(x + skip, w),
        "SkipSimplifiedLayerNormalization(x, skip, w, epsilon=1e-5)",
        "Mul(Div(s := Add(x, skip), Sqrt(Add(ReduceMean(Mul(s, s), axes=[-1]), 1e-5))), w)",
    ),
    _fused(
        "embed_layer_norm",
        {
            "ids": index(1, 3, below=5, dtype="int32"),
            "words": weight(5, 8),
            "places": weight(3, 8),
            "w": weight(8),
            "b": weight(8),
        },
        lambda ids, words, places, w, b: layers.standardize(words[ids] + places) * w + b,
        "EmbedLayerNormalization(ids, None, words, places, None, w, b, epsilon=1e-5, outputs=2)[0]",
        "LayerNormalization(Add(Gather(words, ids), places), w, b)",
    ),
    _fused("bias_gelu", _BIASED, lambda x, b: layers.gelu(x + b), "BiasGelu(x, b)", _standard_gelu("Add(x, b)")),
    _fused("fast_gelu", _BIASED, lambda x, b: layers.gelu_tanh(x + b), "FastGelu(x, b)"),
    _fused(
        "quick_gelu",
        {"x": data(3, 8)},
        lambda x: x * layers.sigmoid(1.702 * x),
        "QuickGelu(x)",
        "Mul(x, Sigmoid(Mul(x, 1.702)))",
    ),
    _fused(
        "fused_conv",
        {"x": data(1, 2, 4, 4), "w": weight(3, 2, 3, 3)},
        lambda x, w: np.maximum(conv(x, w), 0),
        "FusedConv(x, w, activation='Relu')",
        "Relu(Conv(x, w))",
    ),
    _fused(
        "fused_matmul",
        {"x": data(3, 4), "y": data(5, 4)},
        lambda x, y: x @ y.T / 2,
        "FusedMatMul(x, y, alpha=0.5, transB=1)",
        "Mul(MatMul(x, Transpose(y)), 0.5)",
    ),
]
