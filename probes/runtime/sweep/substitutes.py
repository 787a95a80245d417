"""Other ways to a node's outputs, for when the backend under test does not give them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from probes.onnx_graph.expression import MICROSOFT
from probes.reference.fused import FUSED
from probes.runtime.sweep.engine import Operand, feeds_of, in_place, node_model
from probes.runtime.sweep.plan import Step

_MOST_CHOICES = 6


def _widened(value: Any, dtype: str) -> Any:
    narrow = (
        isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.dtype.itemsize < np.dtype(dtype).itemsize
    )
    return value.astype(dtype) if narrow else value


def _by_numpy(step: Step, operands: Sequence[Operand]) -> list[Any]:
    results = FUSED[step.op_type](*(_widened(operand.value, "float64") for operand in operands), **step.attributes)
    return [result.astype(operands[0].value.dtype) for result in results]


def _by_onnx(step: Step, operands: Sequence[Operand], opsets: dict[str, int]) -> list[Any]:
    """ONNX's evaluator sums float16 in float16, which no runtime does, so it gets float32."""
    onnx, reference = import_module("onnx"), import_module("onnx.reference")
    wide = [operand._replace(value=_widened(operand.value, "float32")) for operand in operands]
    if step.op_type in ("QuantizeLinear", "DequantizeLinear") and not step.domain:
        opsets = {"": max(opsets[""], 19)}  # it has only their later versions, which mean the same
    model = onnx.ModelProto.FromString(node_model(step, wide, opsets))
    return in_place(step, reference.ReferenceEvaluator(model).run(None, feeds_of(step, wide)))


def by_reference(step: Step, operands: Sequence[Operand], opsets: dict[str, int]) -> list[Any] | None:
    """The true outputs, from code that shares nothing with any runtime. None if there is none for this op."""
    if any(name and operand.value is None for name, operand in zip(step.inputs, operands)):
        return None
    try:
        if step.domain == MICROSOFT and step.op_type in FUSED:
            return _by_numpy(step, operands)
        return _by_onnx(step, operands, opsets)
    except Exception:  # no onnx here, no such op in it, or inputs that the op rightly refuses
        return None


def _unfrozen(x: np.ndarray, target: np.ndarray, sizes: Sequence[int]) -> np.ndarray | None:
    """What a Reshape would give had its constant followed the input: the fewest and likeliest changes that fit."""
    dims = [int(size) or x.shape[axis] for axis, size in enumerate(target) if size or axis < x.ndim]
    likely = sorted({*sizes, *x.shape})[:_MOST_CHOICES]
    for changes in range(1, 4):
        for axes in itertools.combinations(
            [axis for axis, size in enumerate(dims) if size > 0][:_MOST_CHOICES], changes
        ):
            for new in itertools.product(*([*likely, 2 * dims[axis], dims[axis] // 2] for axis in axes)):
                # A size that the inputs still have was not the frozen one, unless nothing else fits.
                if changes == 1 and dims[axes[0]] in likely and any(size not in likely for size in dims[:2]):
                    continue
                with suppress(ValueError):
                    return x.reshape([dict(zip(axes, new)).get(axis, size) for axis, size in enumerate(dims)])
    return None


def unfrozen(step: Step, operands: Sequence[Operand], sizes: Sequence[int]) -> list[Any] | None:
    """Lets a sweep go on past a frozen size to the next one. ``sizes`` are the dimensions of the model's inputs."""
    values = [operand.value for operand in operands]
    if step.op_type != "Reshape" or len(values) != 2 or any(value is None for value in values) or values[1].ndim != 1:
        return None
    result = _unfrozen(values[0], values[1], sizes)
    return None if result is None else [result]


def guess(step: Step, operands: Sequence[Operand]) -> list[Any]:
    """Many ops keep their input's shape. That lets later nodes run, though their failures prove less."""
    first = operands[0].value if operands else None
    return [first if isinstance(first, np.ndarray) else None for _ in step.outputs]
