"""Weights in blocks of 4 or 8 bits, for ``MatMulNBits``, and embeddings that are looked up in such blocks."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from inspect import signature
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from probes.api.errors import BackendError
from probes.api.outcome import Status
from probes.backends.onnxruntime import graphs

INT4_BLOCK, _INT8_BLOCKS = 32, (128, 64, 32)
#: Of symmetric 8-bit weights, which are stored unsigned.
_ZERO_POINT = 128


def rounded_in_blocks(weight: np.ndarray, bits: int, block: int) -> np.ndarray:
    """Each block of a column to its own range. ``weight`` has a row for each input."""
    padded = np.pad(weight, ((0, -len(weight) % block), (0, 0))).reshape(-1, block, weight.shape[1])
    least, most = padded.min(1, keepdims=True, initial=0), padded.max(1, keepdims=True, initial=0)
    step = np.maximum(most - least, 1e-30) / (2**bits - 1)
    zero = np.round(-least / step)
    levels = np.clip(np.round(padded / step) + zero, 0, 2**bits - 1)
    return ((levels - zero) * step).reshape(-1, weight.shape[1])[: len(weight)].astype(np.float32)


def _int8_block(layers: Sequence[graphs.WeightedNode]) -> int:
    """The one that stores the least: a block has a scale, and the last one is padded."""
    shapes = [(one.weight.dims[1 - one.output_axis], one.weight.dims[one.output_axis]) for one in layers]
    return min(
        _INT8_BLOCKS, key=lambda block: sum(math.ceil(rows / block) * (block + 4) * columns for rows, columns in shapes)
    )


def _in_blocks(model: Any, bits: int, block: int, skipped: Sequence[str], accuracy_level: int) -> Any:
    too_old = BackendError(Status.SKIPPED, "convert", "this ONNX Runtime has no MatMulNBits of 8 bits")
    try:
        from onnxruntime.quantization import matmul_nbits_quantizer as nbits
    except ImportError:
        raise too_old from None
    if "bits" not in signature(nbits.DefaultWeightOnlyQuantConfig).parameters:
        raise too_old
    config = nbits.DefaultWeightOnlyQuantConfig(block, is_symmetric=bits == 8, accuracy_level=accuracy_level, bits=bits)
    quantizer = nbits.MatMulNBitsQuantizer(model, nodes_to_exclude=graphs.with_later_names(skipped), algo_config=config)
    quantizer.model.replace_gemm_with_matmul()
    quantizer.process()
    return quantizer.model.model


def _products(graph: Any) -> list[graphs.WeightedNode]:
    return [one for one in graphs.weighted_nodes(graph) if one.node.op_type in ("MatMul", "Gemm")]


def _tables(graph: Any) -> list[graphs.WeightedNode]:
    tables = (one for one in graphs.weighted_nodes(graph) if one.node.op_type == graphs.TABLE)
    return [one for one in tables if not any(attribute.i for attribute in one.node.attribute)]  # along its rows


def tied_heads(graph: Any) -> dict[str, Any]:
    """By the name of a table's node: the product that has the same weights, as a language model's head may."""
    return {
        table.node.name: head.node
        for table in _tables(graph)
        for head in _products(graph)
        if head.node.op_type == "MatMul"
        and list(head.weight.dims) == list(table.weight.dims)[::-1]
        and np.array_equal(head.values.T, table.values)
    }


def _lookup(table: graphs.WeightedNode, levels: str, scales: str, graph: Any) -> list[Any]:
    """Nodes that give the table's rows from ``levels``, which has rows × blocks × values, and each block's scale."""
    node, (rows, width) = table.node, table.weight.dims
    constants: dict[str, np.ndarray] = {
        "zero": np.array(_ZERO_POINT, np.float32),
        "by_block": np.array([rows, -1, 1], np.int64),
        "first": np.array([0], np.int64),
        "last": np.array([-1], np.int64),
        "width": np.array([width], np.int64),
    }

    def own(name: str) -> str:
        return f"{node.name}/{name}"

    steps = [
        graphs.Step("Gather", [levels, node.input[1]], own("levels")),
        graphs.Step("Cast", [own("levels")], own("floats"), {"to": TensorProto.FLOAT}),
        graphs.Step("Sub", [own("floats"), own("zero")], own("centred")),
        graphs.Step("Reshape", [scales, own("by_block")], own("all_scales")),
        graphs.Step("Gather", [own("all_scales"), node.input[1]], own("scales")),
        graphs.Step("Mul", [own("centred"), own("scales")], own("blocks")),
        graphs.Step("Shape", [node.input[1]], own("indices")),
        graphs.Step("Concat", [own("indices"), own("last")], own("shape"), {"axis": 0}),
        graphs.Step("Reshape", [own("blocks"), own("shape")], own("padded")),
        graphs.Step("Slice", [own("padded"), own("first"), own("width"), own("last")], node.output[0]),
    ]
    return graphs.new_nodes(graph, {own(name): values for name, values in constants.items()}, steps)


def _own_blocks(table: graphs.WeightedNode, graph: Any) -> tuple[str, str]:
    """With one block for each row."""
    names = f"{table.weight.name}/levels", f"{table.weight.name}/scales"
    if all(one.name != names[0] for one in graph.initializer):
        values = table.values[:, None]
        scales = np.maximum(np.abs(values).max(-1, keepdims=True), 1e-30) / (_ZERO_POINT - 1)
        levels = (np.round(values / scales) + _ZERO_POINT).astype(np.uint8)
        graph.initializer.extend(map(numpy_helper.from_array, (levels, scales.astype(np.float32)), names))
    return names


def _shrink_tables(graph: Any, head_outputs: dict[str, str], shrunk: Collection[str]) -> None:
    heads = {node.output[0]: node for node in graph.node if node.op_type == "MatMulNBits"}
    replaced = {}
    for table in _tables(graph):
        if head := heads.get(head_outputs.get(table.node.name)):
            replaced[table.node.name] = _lookup(table, head.input[1], head.input[2], graph)
        elif table.node.name in shrunk:
            replaced[table.node.name] = _lookup(table, *_own_blocks(table, graph), graph)
    tables = {node.input[0] for node in graph.node if node.name in replaced}
    graphs.replace_nodes(graph, [one for node in graph.node for one in replaced.get(node.name, [node])])
    unused = tables - {name for node in graph.node for name in node.input}
    for initializer in [one for one in graph.initializer if one.name in unused]:
        graph.initializer.remove(initializer)


def quantize(model: Any, bits: int, keep: Collection[str], accuracy_level: int, smallest: bool) -> Any:
    """What is kept stays in float at 8 bits, and gets 8 bits at 4. So does a head that serves as a table too."""
    heads = {table: (head.name, head.output[0]) for table, head in tied_heads(model.graph).items()}
    block = _int8_block(_products(model.graph))
    if bits == 4:
        model = _in_blocks(model, 4, INT4_BLOCK, [*keep, *(name for name, _ in heads.values())], accuracy_level)
    model = _in_blocks(model, 8, block, () if bits == 4 else list(keep), accuracy_level)
    if not any(node.op_type == "MatMulNBits" for node in model.graph.node):
        raise BackendError(Status.SKIPPED, "convert", "it takes only matrix products with constant weights")
    shrunk = [one.node.name for one in _tables(model.graph) if smallest and one.node.name not in keep]
    _shrink_tables(model.graph, {table: output for table, (_, output) in heads.items() if table not in keep}, shrunk)
    return model
