"""Attention, embeddings and recurrent layers."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from probes.ops.record import Form, Op, data, index, unit, weight
from probes.reference import layers, sequences

_QKV = {"q": data(1, 2, 3, 4), "k": data(1, 2, 3, 4), "v": data(1, 2, 3, 4)}
_TABLE = {"ids": index(2, 3, below=6), "w": weight(6, 4)}
_SCORES = "Mul(MatMul(q, Transpose(k, perm=[0, 1, 3, 2])), 0.5)"
_BY_HAND = Form(
    "MatMul and Softmax", "F.softmax(q @ k.transpose(-1, -2) * 0.5, -1) @ v", f"MatMul(Softmax({_SCORES}), v)"
)


def _recurrent(name: str, reference: Callable[..., Any], gates: list[int], call: str, node: str) -> Op:
    """``gates`` picks ONNX's order of the gates from torch's."""
    rows = [gate * 2 + row for gate in gates for row in range(2)]
    weights = ", ".join(f"Unsqueeze(Gather({name}, {rows}), [0])" for name in "wr")
    return Op(
        name,
        {"x": data(3, 1, 3), "w": weight(len(rows), 3), "r": weight(len(rows), 2), "h": unit(1, 1, 2)},
        reference,
        torch=f"torch.{call}, [w, r], False, 1, 0.0, False, False, False)[0]",
        onnx=f"Squeeze({node.format(weights)}, hidden_size=2), [1])",
    )


OPS = [
    Op(
        "attention",
        _QKV,
        layers.attention,
        "F.scaled_dot_product_attention(q, k, v)",
        _BY_HAND.onnx,
        rewrite=_BY_HAND._replace(onnx=None),
        free_axes=(0,),
    ),
    Op(
        "masked_attention",
        {**_QKV, "bias": data(3, 3)},
        layers.attention,
        "F.scaled_dot_product_attention(q, k, v, bias)",
        f"MatMul(Softmax(Add({_SCORES}, bias)), v)",
        free_axes=(0,),
    ),
    Op(
        "causal_attention",
        _QKV,
        lambda q, k, v: layers.attention(q, k, v, layers.causal_bias(3, 3)),
        "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
        "Attention(q, k, v, is_causal=1)",
        opset=23,
        rewrite=Form(
            "MatMul and Softmax with a mask",
            onnx=f"MatMul(Softmax(Add({_SCORES}, [[0.0, -1e4, -1e4], [0.0, 0.0, -1e4], [0.0, 0.0, 0.0]])), v)",
        ),
    ),
    Op(
        "grouped_query_attention",
        {**_QKV, "k": data(1, 1, 3, 4), "v": data(1, 1, 3, 4)},
        layers.attention,
        "F.scaled_dot_product_attention(q, k, v, enable_gqa=True)",
        "Attention(q, k, v)",
        opset=23,
        rewrite=_BY_HAND,
    ),
    Op(
        "rotary_embedding",
        {"x": data(1, 2, 3, 4), "cos": unit(1, 3, 2), "sin": unit(1, 3, 2)},
        layers.rotary,
        "torch.cat([x[..., :2] * cos - x[..., 2:] * sin, x[..., 2:] * cos + x[..., :2] * sin], -1)",
        "RotaryEmbedding(x, cos, sin)",
        opset=23,
        rewrite=Form(
            "Split, Mul and Concat",
            onnx="Concat(Sub(Mul((h := Split(x, axis=3, outputs=2))[0], cos), Mul(h[1], sin)),"
            " Add(Mul(h[1], cos), Mul(h[0], sin)), axis=3)",
        ),
    ),
    Op("embedding", _TABLE, lambda ids, w: w[ids], "F.embedding(ids, w)", "Gather(w, ids)"),
    Op("embedding_bag", _TABLE, lambda ids, w: np.sum(w[ids], axis=1), "F.embedding_bag(ids, w, mode='sum')"),
    _recurrent("lstm", sequences.lstm, [0, 3, 1, 2], "lstm(x, (h, h)", "LSTM(x, {}, None, None, h, h"),
    _recurrent("gru", sequences.gru, [1, 0, 2], "gru(x, h", "GRU(x, {}, None, None, h, linear_before_reset=1"),
    _recurrent("rnn", sequences.rnn, [0], "rnn_tanh(x, h", "RNN(x, {}, None, None, h"),
]
