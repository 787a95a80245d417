"""A decoder from onnxruntime-genai's builder, whose attention is one node, with the inputs and outputs of ours."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from probes.api.errors import BackendError
from probes.api.models import BATCH, HubModel, TensorSpec
from probes.api.outcome import Status
from probes.api.recipes import Artifact
from probes.backends.onnxruntime import graphs
from probes.backends.onnxruntime.runner import SHARES_CACHE
from probes.prediction.loop import cache_names, past_name, present_name
from probes.runtime import hub_files, scratch

_ATTENTION, _BIAS_INPUT, _HEAD = "GroupQueryAttention", 10, "/lm_head/MatMul"
_GRAPH, _WEIGHTS = "model.onnx", "model.onnx.data"


def _does_not_apply(why: str) -> BackendError:
    return BackendError(Status.SKIPPED, "convert", f"onnxruntime-genai's builder {why}")


def _run_builder(source: str, folder: str) -> None:
    """The table stays apart from the head, so that a quantizer sees both."""
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source, "-o", folder, "-p", "fp32"]
    command += ["-e", "cpu", "-c", os.path.join(folder, "cache")]
    command += ["--extra_options", "shared_embeddings=false", "hf_token=false", "hf_remote=false"]
    done = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    last_line = done.stderr.strip().rpartition("\n")[2]
    if done.returncode < 0 or (done.returncode and re.search("MemoryError|OSError", last_line)):
        raise BackendError(Status.CRASHED, "convert", f"onnxruntime-genai's builder stopped: {last_line}")
    if done.returncode:
        raise _does_not_apply(f"does not take it: {last_line}")


def _our_name(name: str) -> str:
    if cached := re.fullmatch(r"(past_key_values|present)\.(\d+)\.(key|value)", name):
        return (present_name if cached[1] == "present" else past_name)(f"{cached[3]}_{cached[2]}")
    return {"input_ids": "tokens", "position_ids": "positions"}.get(name, name)


def _padding_nodes(graph: Any) -> list[Any]:
    """The builder takes padding to be on the right. So it is told of none, and a bias hides ours, on the left."""
    constants = {"one": np.int64(1), "middle_axes": np.array([1, 2], np.int64), "hidden": np.float32(-1e30)}
    constants.update({"seen": np.float32(0), "ones": np.array([1], np.int64)})
    steps = [
        graphs.Step("Max", ["mask", "one"], "attention_mask"),
        graphs.Step("Cast", ["mask"], "is_real", {"to": TensorProto.BOOL}),
        graphs.Step("Where", ["is_real", "seen", "hidden"], "key_bias"),
        graphs.Step("Unsqueeze", ["key_bias", "middle_axes"], "bias_of_a_query"),
        graphs.Step("Shape", ["tokens"], "queries", {"start": 1}),
        graphs.Step("Concat", ["queries", "ones"], "bias_shape", {"axis": 0}),
        graphs.Step("Expand", ["bias_of_a_query", "bias_shape"], "padding_bias"),
    ]
    return graphs.new_nodes(graph, constants, steps)


def _attentions(graph: Any) -> list[Any]:
    return [node for node in graph.node if node.op_type == _ATTENTION]


def _restore_window(graph: Any, config: Mapping[str, Any]) -> None:
    """The builder drops a sliding window that all the layers have, as Mistral's do."""
    windows = [one for node in _attentions(graph) for one in node.attribute if one.name == "local_window_size"]
    layer_types = config.get("layer_types") or ()
    is_in_all_layers = config.get("use_sliding_window", True) and "full_attention" not in layer_types
    if config.get("sliding_window") and is_in_all_layers and all(window.i < 0 for window in windows):
        for window in windows:
            window.i = config["sliding_window"]


def _declared(name: str, dtype: str, dims: Sequence[int | str | None]) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims)


def _adapt(graph: Any, inputs: Sequence[TensorSpec]) -> None:
    specs = {spec.name: spec for spec in inputs}
    cache = cache_names(specs)
    taken = {_our_name(one.name) for one in graph.input} - {"attention_mask"} | {"mask", "wanted"}
    attentions = _attentions(graph)
    head = next((node for node in graph.node if node.name == _HEAD), None)
    if head is None or 2 * len(attentions) != len(cache) or not taken <= set(specs):
        raise _does_not_apply("gives it another kind of attention or state")
    for node in graph.node:
        node.input[:], node.output[:] = map(_our_name, node.input), map(_our_name, node.output)
    for node in attentions:
        node.input.extend([""] * (_BIAS_INPUT + 1 - len(node.input)))
        node.input[_BIAS_INPUT] = "padding_bias"
    selection = helper.make_node("Gather", [head.input[0], "wanted"], ["wanted_states"], "/wanted_states", axis=1)
    head.input[0] = "wanted_states"
    nodes = [one for node in graph.node for one in ([selection, node] if node.name == _HEAD else [node])]
    graphs.replace_nodes(graph, [*_padding_nodes(graph), *nodes])
    vocabulary = graph.output[0].type.tensor_type.shape.dim[-1].dim_value
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.extend(_declared(spec.name, spec.dtype, spec.dims or ()) for spec in inputs if spec.name in taken)
    graph.output.append(_declared("logits", "float32", (BATCH, "wanted", vocabulary)))
    for name in cache:
        _, heads, _, width = specs[past_name(name)].dims or ()
        graph.output.append(_declared(present_name(name), "float32", (BATCH, heads, "total", width)))


def build(hub_model: HubModel, inputs: Sequence[TensorSpec], folder: str) -> Artifact:
    source = os.path.dirname(os.path.abspath(hub_files.fetch(hub_model, "config.json") or ""))
    with tempfile.TemporaryDirectory(dir=scratch.folder()) as draft:
        _run_builder(source, draft)
        model = onnx.load(os.path.join(draft, _GRAPH), load_external_data=False)
        _adapt(model.graph, inputs)
        _restore_window(model.graph, hub_files.read_json(hub_model, "config.json"))
        shutil.move(os.path.join(draft, _WEIGHTS), folder)
    model.metadata_props.add(key=SHARES_CACHE, value="1")
    onnx.save(model, path := os.path.join(folder, _GRAPH))
    return Artifact(path, [output.name for output in model.graph.output])
