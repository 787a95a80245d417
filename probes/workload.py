"""A small convolution and attention model, timed to choose among the paths that work.

Every backend gets one CPU thread. On so small a model more threads mostly measure the scheduler.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from probes.api.errors import BackendError
from probes.api.outcome import Status
from probes.backends import BACKENDS
from probes.case import Case
from probes.compare import difference
from probes.dtypes import QUANTIZED_TOLERANCE, TOLERANCE
from probes.ops.record import Op, data, weight
from probes.reference import layers
from probes.reference.windows import conv
from probes.runtime import timer


def _reference(x: np.ndarray, w: np.ndarray, projection: np.ndarray) -> np.ndarray:
    tokens = np.maximum(conv(x, w, pad=1), 0).reshape(-1, 64, 256).swapaxes(1, 2)
    return layers.attention(tokens @ projection, tokens, tokens)


WORKLOAD = Op(
    "workload",
    {
        "x": data(1, 32, 16, 16),
        "w": weight(64, 32, 3, 3, low=-0.08, high=0.08),
        "p": weight(64, 64, low=-0.2, high=0.2),
    },
    _reference,
    torch="F.softmax((t := F.relu(F.conv2d(x, w, padding=1)).flatten(2).transpose(1, 2))"
    " @ p @ t.transpose(1, 2) / 8, -1) @ t",
    onnx="MatMul(Softmax(Div(MatMul(MatMul("
    "t := Transpose(c := Reshape(Relu(Conv(x, w, pads=[1, 1, 1, 1])), [-1, 64, 256]), perm=[0, 2, 1]),"
    " p), c), 8.0)), t)",
)


def measure(backend: str, device: str, dtype: str, rows: int = 1) -> float:
    """Check the result, then give the time of a run in milliseconds."""
    op = replace(WORKLOAD, inputs={**WORKLOAD.inputs, "x": data(rows, 32, 16, 16)})
    case = Case(op, dtype, quantized=dtype == "int8")
    runner = BACKENDS[backend].library().prepare(case, device, timed=True)
    found = difference(runner.run(), case.expected)
    # Errors add up over the layers, and a GPU may multiply in TensorFloat-32.
    tolerance = 2 * (QUANTIZED_TOLERANCE if case.quantized else max(TOLERANCE[dtype], TOLERANCE["tfloat32"]))
    if not found.within(tolerance):
        raise BackendError(Status.WRONG, "compare", found.describe(tolerance))
    return timer.turn(runner.run)
