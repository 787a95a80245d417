"""A model as plain data. ``doctor.models.graphs.plan`` writes it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from probes.case import from_bfloat16
from probes.onnx_graph.types import NUMPY

_BITS = {"bfloat16": 16, "uint4": 4, "int4": 4, "float4e2m1": 4, "uint2": 2, "int2": 2}


class Weight(NamedTuple):
    """A stored tensor, read only while a node needs it. ``path`` is None if its data is missing."""

    dtype: str
    shape: tuple[int, ...]
    path: str | None
    offset: int
    #: The Constant node that holds it, if it is no initializer.
    node: str

    def raw(self) -> bytes:
        assert self.path
        bits = 8 * np.dtype(self.dtype).itemsize if self.dtype in NUMPY else _BITS.get(self.dtype, 8)
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            return file.read(-(-int(np.prod(self.shape)) * bits // 8))

    def array(self) -> np.ndarray | None:
        """bfloat16 comes as float32. None for the other types that numpy lacks, and for damaged data."""
        try:
            if self.dtype == "bfloat16":
                return from_bfloat16(np.frombuffer(self.raw(), "<u2")).reshape(self.shape)
            return np.frombuffer(self.raw(), self.dtype).reshape(self.shape) if self.dtype in NUMPY else None
        except ValueError:
            return None


class Step(NamedTuple):
    name: str
    op_type: str
    domain: str
    #: The serialized node, with its inputs named in0, in1, ... and its outputs out0, out1, ...
    node: bytes
    inputs: list[str]
    outputs: list[str]
    #: As they are once every fault of type is mended.
    input_types: list[str | None]
    output_types: list[str | None]
    #: Some input's type is only assumed, so the values themselves know better.
    guessed: bool
    #: The positions of the inputs that are in the type in which the op computes.
    main_inputs: list[int]
    #: For ops outside the standard domain, and for control flow.
    attributes: dict[str, Any]
    bodies: dict[str, Body]
    captured: list[str]


class Body(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    weights: dict[str, Weight]
    steps: list[Step]


class Plan(NamedTuple):
    graph: Body
    #: Those at which the runtime gets the nodes, and the model's own.
    opsets: dict[str, int]
    own_opsets: dict[str, int]
