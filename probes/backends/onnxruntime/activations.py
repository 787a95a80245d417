"""The values that a graph's inner tensors take on calibration calls."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import helper

from probes.backends.onnxruntime import graphs, sessions
from probes.runtime import npz, scratch


def activations(
    model: Any, names: Sequence[str], calls: Sequence[str], is_large: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """For each call in turn: each of these tensors that is not empty, with a column for each channel."""
    outputs, own = model.graph.output, len(model.graph.output)
    given = {output.name for output in outputs}
    outputs.extend(helper.make_empty_tensor_value_info(name) for name in names if name not in given)
    with tempfile.TemporaryDirectory(dir=scratch.folder()) as folder:
        run = sessions.function_of(graphs.save(model, folder, is_large))
        del outputs[own:]
        for call in calls:
            found = run(npz.load(call))
            yield from ((name, found[name].reshape(-1, found[name].shape[-1])) for name in names if found[name].size)
        del run
