"""Test models, timed to choose among the paths that work.

One is a block of MiniLM's size on 128 tokens, and one a bottleneck of resnet-50's. The small one only shows cheaply
that a dtype is hopelessly slow. Every backend gets one CPU thread, so that no other program decides the order.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np

from probes.api.backend import PreparedOp
from probes.api.errors import BackendError
from probes.api.outcome import Status
from probes.backends import BACKENDS
from probes.case import Case
from probes.compare import difference
from probes.dtypes import QUANTIZED_TOLERANCE, TOLERANCE
from probes.ops.record import Input, Op, data, weight
from probes.reference import layers
from probes.reference.windows import conv
from probes.runtime import timer


def _small(x: np.ndarray, w: np.ndarray, projection: np.ndarray) -> np.ndarray:
    tokens = np.maximum(conv(x, w, pad=1), 0).reshape(-1, 64, 256).swapaxes(1, 2)
    return layers.attention(tokens @ projection, tokens, tokens)


def _encoder_block(x: np.ndarray, *weights: np.ndarray) -> np.ndarray:
    query, key, value, up, down = weights
    attended = x + layers.multi_head_attention(x @ query, x @ key, x @ value, 6)
    hidden = attended @ up
    return attended + (hidden * layers.sigmoid(hidden)) @ down


def _bottleneck(x: np.ndarray, *weights: np.ndarray) -> np.ndarray:
    def pointwise(values: np.ndarray, w: np.ndarray) -> np.ndarray:
        return (w[:, :, 0, 0] @ values.reshape(len(values), -1, 28 * 28)).reshape(len(values), -1, 28, 28)

    widen, narrow, spatial, again = weights
    wide = np.maximum(pointwise(x, widen), 0)
    inner = np.maximum(conv(np.maximum(pointwise(wide, narrow), 0), spatial, pad=1), 0)
    return np.maximum(wide + pointwise(inner, again), 0).mean((2, 3))


def _weight(*shape: int, inputs: int) -> Input:
    """It keeps the size of the values."""
    return weight(*shape, low=-(inputs**-0.5), high=inputs**-0.5)


def _heads(projected: str, order: list[int]) -> str:
    return f"Transpose(Reshape({projected}, [-1, 128, 6, 64]), perm={order})"


_SMALL = Op(
    "small",
    {
        "x": data(1, 32, 16, 16),
        "w": weight(64, 32, 3, 3, low=-0.08, high=0.08),
        "p": weight(64, 64, low=-0.2, high=0.2),
    },
    _small,
    torch="F.softmax((t := F.relu(F.conv2d(x, w, padding=1)).flatten(2).transpose(1, 2))"
    " @ p @ t.transpose(1, 2) / 8, -1) @ t",
    onnx="MatMul(Softmax(Div(MatMul(MatMul("
    "t := Transpose(c := Reshape(Relu(Conv(x, w, pads=[1, 1, 1, 1])), [-1, 64, 256]), perm=[0, 2, 1]),"
    " p), c), 8.0)), t)",
)
_TRANSFORMER = Op(
    "transformer",
    {
        "x": data(1, 128, 384),
        **{name: _weight(384, 384, inputs=384) for name in "qkv"},
        "up": _weight(384, 1536, inputs=384),
        "down": _weight(1536, 384, inputs=1536),
    },
    _encoder_block,
    torch="(a := x + F.scaled_dot_product_attention("
    + ", ".join(f"(x @ {name}).view(-1, 128, 6, 64).transpose(1, 2)" for name in "qkv")
    + ").transpose(1, 2).flatten(2)) + F.silu(a @ up) @ down",
    onnx="Add(a := Add(x, Reshape(Transpose(MatMul(Softmax(Div(MatMul("
    f"{_heads('MatMul(x, q)', [0, 2, 1, 3])}, {_heads('MatMul(x, k)', [0, 2, 3, 1])}), 8.0)),"
    f" {_heads('MatMul(x, v)', [0, 2, 1, 3])}), perm=[0, 2, 1, 3]), [-1, 128, 384])),"
    " MatMul(Mul(h := MatMul(a, up), Sigmoid(h)), down))",
)
_CONVOLUTIONAL = Op(
    "convolutional",
    {
        "x": data(1, 64, 28, 28),
        "widen": _weight(512, 64, 1, 1, inputs=64),
        "narrow": _weight(128, 512, 1, 1, inputs=512),
        "spatial": _weight(128, 128, 3, 3, inputs=9 * 128),
        "again": _weight(512, 128, 1, 1, inputs=128),
    },
    _bottleneck,
    torch="F.relu((w := F.relu(F.conv2d(x, widen))) + F.conv2d("
    "F.relu(F.conv2d(F.relu(F.conv2d(w, narrow)), spatial, padding=1)), again)).mean((2, 3))",
    onnx="Flatten(GlobalAveragePool(Relu(Add(w := Relu(Conv(x, widen)),"
    " Conv(Relu(Conv(Relu(Conv(w, narrow)), spatial, pads=[1, 1, 1, 1])), again)))))",
)
#: It shows what a call of the runtime costs by itself.
_OVERHEAD = Op("overhead", {"x": data(4, 8), "w": weight(8, 8)}, np.matmul, "x @ w", "MatMul(x, w)")
#: Baselines hold times over those of the transformer and the overhead, so these two must stay as they are.
_WORKLOADS = {op.name: op for op in (_SMALL, _TRANSFORMER, _CONVOLUTIONAL, _OVERHEAD)}


def measure(backend: str, device: str, dtype: str, name: str, rows: int = 1) -> float:
    """Check the result, then give the time of a run in milliseconds."""
    op = _WORKLOADS[name]
    op = replace(op, inputs={**op.inputs, "x": data(rows, *op.inputs["x"].shape[1:])})
    case = Case(op, dtype, quantized=dtype == "int8")
    runner = BACKENDS[backend].library().prepare(case, device, timed=True)
    found = difference(runner.run(), case.expected)
    # Errors add up over the layers, and a GPU may multiply in TensorFloat-32.
    tolerance = 2 * (QUANTIZED_TOLERANCE if case.quantized else max(TOLERANCE[dtype], TOLERANCE["tfloat32"]))
    if not found.within(tolerance):
        raise BackendError(Status.WRONG, "compare", found.describe(tolerance))
    return timer.turn(runner.run)


@lru_cache(maxsize=1)
def _prepared(backend: str, device: str, name: str) -> PreparedOp:
    runner = BACKENDS[backend].library().prepare(Case(_WORKLOADS[name], "float32"), device, timed=True)
    timer.warm_up(runner.run)
    return runner


def turn(backend: str, device: str, name: str, by_cpu_time: bool) -> float:
    """One timing in float32, in milliseconds."""
    return (timer.turn_by_cpu_time if by_cpu_time else timer.turn)(_prepared(backend, device, name).run)
