"""Cast a call's operands as CUDA's autocast would. The lists are those of torch's documentation."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map

from probes.backends.torch.retry import name_of, tensors_in

_NARROWED = {
    *(
        "linear",
        "matmul",
        "__matmul__",
        "__rmatmul__",
        "mm",
        "bmm",
        "mv",
        "addmm",
        "addbmm",
        "baddbmm",
        "addmv",
        "addr",
    ),
    *("einsum", "linalg_multi_dot", "prelu", "scaled_dot_product_attention", "multi_head_attention_forward"),
    *(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}
#: CUDA refuses binary_cross_entropy, and the watcher says so.
_WIDENED = {
    "binary_cross_entropy",
    *("softmax", "log_softmax", "softmin", "softplus", "layer_norm", "group_norm", "normalize", "norm", "renorm"),
    *("pow", "__pow__", "__rpow__", "__rdiv__", "__rtruediv__", "reciprocal", "rsqrt", "exp", "expm1", "erfinv"),
    *("log", "log2", "log10", "log1p", "acos", "asin", "tan", "sinh", "cosh", "sum", "prod", "cumsum", "cumprod"),
    *("cdist", "pdist", "dist", "cosine_similarity", "cross_entropy", "kl_div", "binary_cross_entropy_with_logits"),
}
_TO_THE_WIDEST = {
    "addcdiv",
    "addcmul",
    "atan2",
    "bilinear",
    "cross",
    "dot",
    "grid_sample",
    "index_put",
    "scatter_add",
    "tensordot",
}
_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)


def cast(function: Any, args: Any, kwargs: Any, narrow: torch.dtype) -> tuple[Any, Any]:
    name = name_of(function)
    is_mixed = name in _TO_THE_WIDEST and any(one.dtype == torch.float32 for one in tensors_in((args, kwargs)))
    if "out" in kwargs or not (name in _NARROWED or name in _WIDENED or name.endswith("_loss") or is_mixed):
        return args, kwargs
    dtype = narrow if name in _NARROWED else torch.float32
    return tree_map(
        lambda leaf: leaf.to(dtype) if torch.is_tensor(leaf) and leaf.dtype in _ELIGIBLE else leaf, (args, kwargs)
    )
