"""Find a Resize whose scales went through float16 and back. It loads, and gives another size."""

from collections.abc import Iterator
from math import prod

from onnx import numpy_helper

from doctor.evaluation.culprits import blame
from doctor.models.graphs import weights
from doctor.models.graphs.model import OnnxModel
from probes.api.faults import Fault
from probes.runtime.sweep.scales import RESIZES, position_of_scales, unrounded

_MOST_SCALES = 8


def rounded_scales(graph: OnnxModel) -> Iterator[Fault]:
    resizes = [node for node in graph.nodes.values() if node.op_type in RESIZES and len(node.input) > 1]
    if not resizes:
        return
    stored = weights.tensors(graph.proto.graph)
    small = {name: item for name, item in stored if prod(item.dims) <= _MOST_SCALES and not weights.is_external(item)}
    passing = (node for node in graph.nodes.values() if node.op_type in ("Cast", "Concat", "Identity"))
    sources = {node.output[0]: list(node.input) for node in passing if node.output}
    for node in resizes:
        names = {node.input[position_of_scales(len(node.input))]}
        for _ in range(4):
            names = {source for name in names for source in sources.get(name, [name])}
        for values in (numpy_helper.to_array(small[name]) for name in sorted(names) if name in small):
            if values.dtype.kind == "f" and (unrounded(values) != values.astype("float32")).any():
                yield blame(graph, "rounded-scales", node.name, f"its scales hold {values.tolist()}")
                break
