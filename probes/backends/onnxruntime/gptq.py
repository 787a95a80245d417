"""GPTQ a block at a time: the rows of a weight that are rounded later make up for the errors of the earlier ones.

It changes only the float weights. ONNX Runtime's quantizer then rounds each block just as was foreseen here.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from probes.api import jobs
from probes.backends.onnxruntime import blocks, graphs
from probes.backends.onnxruntime.activations import activations

#: Of an activation, over all the calls.
_MOST_ROWS = 2048
#: The share of the mean power that is added to each channel's. Without it the weights would fit only these few rows.
_DAMPING = 0.1
_QUIET_SECONDS = 30


def _upper_factor(rows: np.ndarray) -> np.ndarray:
    """Of the inverse of the rows' covariance. Each row counts alike, as a few tokens are far louder than others."""
    rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    covariance = (rows.T @ rows).astype(np.float64)
    covariance[np.diag_indices_from(covariance)] += _DAMPING * covariance.diagonal().mean() + 1e-12
    return np.linalg.cholesky(np.linalg.inv(covariance)).T.astype(np.float32)


def compensated(weight: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """``weight`` has a row for each input, and ``rows`` a column."""
    weight, factor = weight.copy(), _upper_factor(rows)
    for first in range(0, len(weight) - blocks.INT4_BLOCK, blocks.INT4_BLOCK):
        own, later = slice(first, first + blocks.INT4_BLOCK), slice(first + blocks.INT4_BLOCK, None)
        error = weight[own] - blocks.rounded_in_blocks(weight[own], 4, blocks.INT4_BLOCK)
        weight[later] -= np.linalg.solve(factor[own, own], factor[own, later]).T @ error
    return weight


def compensate(model: Any, calls: Sequence[str], keep: Collection[str], is_large: bool) -> None:
    """All the products that are to get 4 bits."""
    finer = {*keep, *(head.name for head in blocks.tied_heads(model.graph).values())}
    by_input = {
        name: rounded
        for name, products in graphs.products_by_input(model.graph).items()
        if (rounded := [product for product in products if product.node.name not in finer])
    }
    seen, most = defaultdict(list), max(_MOST_ROWS // len(calls), 1)
    for name, rows in activations(model, list(by_input), calls, is_large):
        seen[name].append(rows[:: -(-len(rows) // most)].copy())
    reported = time.monotonic()
    for number, name in enumerate(seen):
        if time.monotonic() - reported > _QUIET_SECONDS:
            jobs.report_progress(f"fitting int4 weights: {number / len(seen):.0%}")
            reported = time.monotonic()
        weights = [np.moveaxis(product.values, product.output_axis, 1) for product in by_input[name]]
        ends = np.cumsum([weight.shape[1] for weight in weights])[:-1]
        fitted = np.hsplit(compensated(np.hstack(weights), np.vstack(seen[name])), ends)
        for product, weight in zip(by_input[name], fitted):
            values = np.moveaxis(weight, 1, product.output_axis)
            product.weight.CopyFrom(numpy_helper.from_array(values, product.weight.name))
