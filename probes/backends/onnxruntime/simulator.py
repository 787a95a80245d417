"""A float ONNX graph whose layers round their inputs and weights on request."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import numpy as np
from onnx import TensorProto, helper

from probes.api.recipes import Layer
from probes.backends.onnxruntime import graphs, sessions
from probes.runtime import npz
from probes.runtime.sensitivity import WORK_OF_A_VALUE

_ACTIVATIONS = ("Relu", "Clip")


def rounded(values: np.ndarray, axis: int | None, levels: int) -> np.ndarray:
    """With one scale for each position along that axis, or one for all."""
    others = tuple(other for other in range(values.ndim) if other != axis)
    step = np.maximum(np.abs(values).max(others, keepdims=True), 1e-30) / levels
    return np.asarray(np.round(values / step) * step, np.float32)


def _rounding(source: str, result: str, switch: str) -> Any:
    """A node that gives the tensor in 8 bits if the switch is on."""

    def branch(name: str, nodes: list[Any]) -> Any:
        return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)])

    parts, on, off = [f"{result}/{part}" for part in ("integers", "scale", "zero")], f"{result}/on", f"{result}/off"
    rounds = [
        helper.make_node("DynamicQuantizeLinear", [source], parts),
        helper.make_node("DequantizeLinear", parts, [on]),
    ]
    passes = [helper.make_node("Identity", [source], [off])]
    return helper.make_node("If", [switch], [result], then_branch=branch(on, rounds), else_branch=branch(off, passes))


def _sums_after(graph: Any, layers: Sequence[graphs.WeightedNode]) -> list[Any]:
    """The residual connections."""
    results = {one.node.output[0] for one in layers}
    constants = {one.name for one in graph.initializer}
    sums = [node for node in graph.node if node.op_type == "Add" and constants.isdisjoint(node.input)]
    return [node for node in sums if not results.isdisjoint(node.input)]


def _work_for_each_value(layer: graphs.WeightedNode | None) -> float:
    """Of its output, or of an LSTM's input."""
    if layer is None or layer.node.op_type == graphs.TABLE:
        return WORK_OF_A_VALUE
    axis = -1 if layer.node.op_type == graphs.RECURRENT else layer.output_axis
    return float(math.prod(layer.weight.dims) / layer.weight.dims[axis])


class OnnxSimulator:
    """Weights become inputs with a default, so that one layer's rounded ones can be fed.

    ``inputs`` and ``outputs`` say which activations of a layer are rounded. ``round_weight`` does that to a weight.
    """

    def __init__(
        self,
        path: str,
        folder: str,
        kinds: Sequence[str],
        round_weight: Callable[[graphs.WeightedNode], np.ndarray],
        inputs: bool,
        outputs: bool,
    ) -> None:
        model = graphs.load(path)
        graph, self._round_weight = model.graph, round_weight
        self._outputs = [output.name for output in graph.output]
        self._weighted = {one.node.name: one for one in graphs.weighted_nodes(graph) if one.node.op_type in kinds}
        sums = {node.name for node in _sums_after(graph, list(self._weighted.values()))} if outputs else set()
        switched = [node for node in graph.node if node.name in self._weighted or node.name in sums]
        self._names = [node.name for node in switched]
        activations = {node.input[0]: node for node in graph.node if node.op_type in _ACTIVATIONS}
        before: dict[str, list[Any]] = {}
        after: dict[str, list[Any]] = {}
        for node in switched:
            switch, size = f"{node.name}/switch", f"{node.name}/size"
            graph.input.append(helper.make_tensor_value_info(switch, TensorProto.BOOL, []))
            graph.output.append(helper.make_tensor_value_info(size, TensorProto.INT64, []))
            positions = (0, 1) if node.name in sums else (0,) if inputs and node.op_type != graphs.TABLE else ()
            for position in positions:
                source, node.input[position] = node.input[position], f"{node.name}/input{position}"
                before.setdefault(node.name, []).append(_rounding(source, node.input[position], switch))
            if node.op_type == graphs.RECURRENT:  # it may give only its last state
                after.setdefault(node.name, []).append(helper.make_node("Size", [node.input[0]], [size]))
                continue
            last = activations.get(node.output[0], node)
            result = last.output[0]
            if outputs:
                last.output[0] = f"{result}/unrounded"
                after.setdefault(last.name, []).append(_rounding(last.output[0], result, switch))
            after.setdefault(last.name, []).append(helper.make_node("Size", [result], [size]))
        declared = {one.name for one in graph.input}
        for weight in {one.weight.name: one.weight for one in self._weighted.values()}.values():
            if weight.name not in declared:
                graph.input.append(helper.make_tensor_value_info(weight.name, TensorProto.FLOAT, weight.dims))
        nodes = [one for node in graph.node for one in (*before.get(node.name, ()), node, *after.get(node.name, ()))]
        graphs.replace_nodes(graph, nodes)
        self._run = sessions.function_of(graphs.save(model, folder, graphs.is_large(path)))

    def _all_outputs(self, feeds: Mapping[str, Any], rounding: Sequence[int]) -> dict[str, Any]:
        chosen = [self._names[position] for position in rounding]
        weighted = [self._weighted[name] for name in chosen if name in self._weighted]
        switches = {f"{name}/switch": np.array(name in chosen) for name in self._names}
        return self._run({**feeds, **switches, **{one.weight.name: self._round_weight(one) for one in weighted}})

    def layers(self, feeds: Mapping[str, Any]) -> list[Layer]:
        outputs, found = self._all_outputs(feeds, ()), []
        for name in self._names:
            layer, size = self._weighted.get(name), int(outputs[f"{name}/size"])
            weights = math.prod(layer.weight.dims) if layer else 0
            found.append(Layer((name,), size * _work_for_each_value(layer), weights))
        return found

    def run(self, feeds: Mapping[str, Any], rounding: Sequence[int]) -> dict[str, np.ndarray]:
        outputs = self._all_outputs(feeds, rounding)
        return npz.flat({name: outputs[name] for name in self._outputs})
