"""The record that describes an op, and the words for its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import numpy as np

from probes.api.faults import SourceLine
from probes.dtypes import FLOATS

#: Every runtime since 2023 takes it.
USUAL_OPSET = 17
#: The weights of an int4 cell are multiples of the step, and so many of them share a scale.
INT4_STEP, INT4_BLOCK = 0.125, 32


class Input(NamedTuple):
    """A tensor of values from ``low`` to ``high``, in the cell's dtype unless ``dtype`` is set."""

    shape: tuple[int, ...]
    low: float = -2.0
    high: float = 2.0
    dtype: str | None = None
    #: A constant of the model, which converters and quantizers may fold, and not a feed.
    weight: bool = False
    #: Used as they are, in place of random ones.
    values: Any = None


def data(*shape: int, low: float = -2.0, high: float = 2.0, dtype: str | None = None) -> Input:
    return Input(shape, low, high, dtype)


def weight(*shape: int, low: float = -1.0, high: float = 1.0, dtype: str | None = None) -> Input:
    return Input(shape, low, high, dtype, weight=True)


def positive(*shape: int) -> Input:
    return Input(shape, 0.5, 3.0)


def unit(*shape: int) -> Input:
    return Input(shape, -0.9, 0.9)


def index(*shape: int, below: int, dtype: str = "int64") -> Input:
    return Input(shape, 0, below - 1, dtype)


def mask(*shape: int) -> Input:
    return Input(shape, 0, 1, "bool")


def given(values: Any, dtype: str | None = None, weight: bool = False) -> Input:
    return Input(np.shape(values), dtype=dtype, weight=weight, values=values)


def distinct(*shape: int) -> Input:
    """Values that differ in every numeric dtype, for ops whose answer to a tie is not defined."""
    count = int(np.prod(shape))
    return given(np.random.RandomState(count).permutation(count).reshape(shape))


class Form(NamedTuple):
    """Another formulation of an op, tried as a fallback. Its ONNX is at the usual opset."""

    summary: str
    torch: str | None = None
    onnx: str | None = None


class Origin(NamedTuple):
    """Of an op that a user added."""

    where: SourceLine
    #: What its ``torch`` expression uses of that file.
    names: Mapping[str, Any]
    #: A reproducer must run the file first.
    is_needed: bool
    #: The file's name as a module, if it is in a package.
    module: str


@dataclass(frozen=True)
class Op:
    """One op. ``torch`` and ``onnx`` are Python expressions over the names in ``inputs``.

    ``torch`` sees ``torch`` and ``F``; ``onnx`` is described in ``probes.onnx_graph.expression``.
    ``reference`` takes the inputs in order, floats as float64 and integers as int64.
    """

    name: str
    inputs: dict[str, Input]
    reference: Callable[..., Any]
    torch: str | None = None
    onnx: str | None = None
    dtypes: tuple[str, ...] = FLOATS
    opset: int = USUAL_OPSET
    rewrite: Form | None = None
    #: Quantizers handle this op. Its int8 cell is the quantized float op, and not one on integers.
    quantize: bool = False
    #: The call on quantized tensors. It also sees ``QF`` and the result's ``scale`` and ``zero``.
    torch_int8: str | None = None
    #: How far an integer result may be off, for ops that round.
    steps: int = 0
    #: The inputs that get a gradient. None stands for all the floats.
    gradients: tuple[str, ...] | None = None
    #: The first feed's axes, of 0 and -1, that the expressions take at any size that the reference takes.
    free_axes: tuple[int, ...] = (0, -1)
    #: False where a value is a size or an index, or where large ones have no defined result.
    takes_large_values: bool = True
    #: No build has a kernel for the CPU.
    needs_gpu: bool = False
    origin: Origin | None = None

    @property
    def place(self) -> str:
        return self.origin.where.place if self.origin else self.name
