"""Which cell stands for a kernel that torch dispatches. The cells' own expressions are run to learn that."""

from __future__ import annotations

import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch

from probes.api.op_uses import DTYPE_OP
from probes.backends.torch.expression import Call, tensors_of
from probes.backends.torch.modes import Functions, Ops
from probes.backends.torch.retry import name_of
from probes.case import Case
from probes.catalog import torch_name
from probes.ops import OPS
from probes.ops.record import Op

#: They allocate, fill or copy, which a device does for every dtype that it has.
_STORAGE_KERNELS = {
    *("clone", "copy", "_to_copy", "fill", "zero", "set", "resize", "scalar_tensor", "lift_fresh", "lift_fresh_copy"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_local_scalar_dense", "empty_strided"),
    *(
        f"{before}{value}{after}"
        for value in ("empty", "zeros", "ones", "full")
        for before, after in (("", ""), ("new_", ""), ("", "_like"))
    ),
}
#: Each device picks kernels of its own for these, so those of the CPU say nothing.
_FUSED_ELSEWHERE = ("scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rms_norm")
#: Other names for the same kernel.
_SAME = {"rsub": "sub", "_safe_softmax": "_softmax", "_native_batch_norm_legit_no_training": "native_batch_norm"}
_SAME.update({"ne": "eq", "norm": "linalg_vector_norm", "_unsafe_index": "index", "_index_put_impl": "index_put"})


def _convolution(weight: torch.Tensor, dilation: Any, transposed: bool, groups: int) -> str:
    """Each of these has kernels of its own behind the one op."""
    kind = "_transpose" if transposed else ""
    if weight.ndim != 4 or transposed:
        return f"conv{kind}{weight.ndim - 2}d"
    if max(dilation) > 1:
        return "dilated_conv2d"
    return "conv2d" if groups == 1 else "depthwise_conv2d" if weight.shape[1] == 1 else "grouped_conv2d"


def kernel_of(op: Any, args: Any, kwargs: Any) -> str:
    """Empty for an op that computes nothing."""
    name = name_of(op).rstrip("_")
    if (
        op.namespace in ("prim", "profiler")
        or torch.Tag.inplace_view in op.tags
        or name.startswith(("sym_", "_assert"))
    ):
        return ""
    if op.is_view and name != "lift_fresh":
        return ""
    if name in ("convolution", "_convolution"):
        return _convolution(args[1], args[5], args[6], args[8])
    if name == "gelu" and kwargs.get("approximate") == "tanh":
        return "gelu_tanh"
    name = name[len("_foreach_") :] if name.startswith("_foreach_") else name
    return _SAME.get(name, name) if op.namespace == "aten" else f"{op.namespace}::{name}"


def is_storage(kernel: str) -> bool:
    return kernel in _STORAGE_KERNELS


def dispatched(op: Op) -> list[tuple[str, str]]:
    """Each kernel of a cell that computes, with the function that Python called for it."""
    case = Case(op, "float32" if "float32" in op.dtypes else op.dtypes[0])
    tensors, running, found = tensors_of(case), [""], []

    def on_call(function: Any, args: Any, kwargs: Any) -> Any:
        running[0] = name_of(function)
        return function(*args, **kwargs)

    def on_op(one: Any, args: Any, kwargs: Any) -> Any:
        found.append((running[0], kernel_of(one, args, kwargs)))
        return one(*args, **kwargs)

    with torch.no_grad(), Ops(on_op), Functions(on_call):
        Call(case.torch)(tensors)
    return [pair for pair in dict.fromkeys(found) if pair[1] and not is_storage(pair[1])]


@lru_cache(maxsize=None)
def _table() -> dict[tuple[str, str], str]:
    """By function and kernel, where either may be empty. Of several cells, the one that does least else."""
    used = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, op in OPS.items():
            with suppress(Exception):  # it has no torch form, or this release lacks it
                used[name] = dispatched(op)
    table: dict[tuple[str, str], str] = {}
    for name, pairs in sorted(
        used.items(), key=lambda item: (len(item[1]), any(one != other for one, other in item[1]))
    ):
        functions, own = {function for function, _ in pairs}, torch_name(OPS[name].torch or "") or name
        for function, kernel in pairs:
            if len(functions) == 1 or function.endswith(own):
                keys = [(function, kernel), (function, ""), *([("", kernel)] if len(pairs) == 1 else [])]
                table.update({key: name for key in keys if key not in table})
    return table


class Kernels:
    """Make it before anything is watched, since it runs ops."""

    def __init__(self) -> None:
        self._table = _table()

    def op_for(self, function: str, kernel: str) -> str:
        """Empty if no cell stands for it. With no kernel, torch refused the function before it reached one."""
        if is_storage(kernel):
            return DTYPE_OP
        if function in _FUSED_ELSEWHERE:
            kernel = ""
        return self._table.get((function, kernel)) or self._table.get(("", kernel), "")
