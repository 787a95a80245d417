"""Which ops have cells in int4 and the 8-bit floats."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from probes import dtypes
from probes.ops.record import INT4_BLOCK, INT4_STEP, Op, data, given, index

#: Those that a model in an 8-bit float is made of.
_IN_FLOAT8 = (
    *("matmul", "linear", "bmm", "conv2d", "embedding", "layer_norm", "softmax", "relu", "add", "mul"),
    *("where", "concat", "transpose", "reshape"),
)
#: Each block has all 16 values, so that a quantizer finds the same grid and loses nothing.
_BLOCKS = np.array([np.random.RandomState(seed).permutation(INT4_BLOCK) % 16 - 8 for seed in range(32)])
_ROWS = _BLOCKS.reshape(16, 2 * INT4_BLOCK) * INT4_STEP
_X = data(2, 2 * INT4_BLOCK)


def _packed_product() -> str:
    """torch's kernels take bfloat16, and each device packs its weights in its own way."""
    codes, grid = f"(c := (w.t() / {INT4_STEP} + 8).int().contiguous())", f"x.new_tensor([{INT4_STEP}, 0])"
    rest = f"{INT4_BLOCK}, {grid}.repeat(2, 16, 1).bfloat16())"
    on_cpu = f"torch._weight_int4pack_mm_for_cpu(x.bfloat16(), torch._convert_weight_to_int4pack_for_cpu(c, 2), {rest}"
    packed = "torch._convert_weight_to_int4pack((c[:, ::2] << 4 | c[:, 1::2]).byte(), 2)"
    return f"{on_cpu} if {codes}.is_cpu else torch._weight_int4pack_mm(x.bfloat16(), {packed}, {rest}"


_PACKED_PRODUCT = _packed_product()
#: They stand in for the records of the same names, whose weights are smaller than a block.
_IN_INT4 = {
    op.name: replace(op, dtypes=("int4",), opset=21)
    for op in (
        Op("matmul", {"x": _X, "w": given(_ROWS.T, weight=True)}, np.matmul, _PACKED_PRODUCT, "MatMul(x, w)"),
        Op(
            "linear",
            {"x": _X, "w": given(_ROWS.T, weight=True), "b": data(16)},
            lambda x, w, b: x @ w + b,
            f"({_PACKED_PRODUCT}) + b",
            "Add(MatMul(x, w), b)",
        ),
        Op(
            "embedding",
            {"ids": index(2, 3, below=16), "w": given(_ROWS, weight=True)},
            lambda ids, w: w[ids],
            onnx="Gather(w, ids)",
        ),
    )
}


def record_in(op: Op, dtype: str) -> Op | None:
    """The record for the op's cells in this dtype, if it has any."""
    if dtype in op.dtypes or (dtype in dtypes.FLOAT8 and op.name in _IN_FLOAT8):
        return op
    return _IN_INT4.get(op.name) if dtype == "int4" else None
