"""`doctor check` against Polygraphy's lint on MiniLM, and its time as a faulty graph grows.

Polygraphy is not installed with the project: `pip install polygraphy onnx-graphsurgeon`, here or
in another environment, and give the path of its `polygraphy` command as the argument.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper
from timing import DOCTOR, in_turns, report, table

TARGET = ["--backend", "onnxruntime", "--device", "cpu", "--no-cache"]


def chain(path, length):
    """Every thousandth node has no kernel."""
    nodes, weights = [], []
    for number in range(length):
        ends = [f"v{number}"], [f"v{number + 1}"]
        if number % 1000 == 500:
            nodes.append(
                helper.make_node(
                    "BiasAdd", [*ends[0], "bias", *ends[0]], ends[1], f"bad{number}", domain="com.microsoft"
                )
            )
        elif number % 2:
            nodes.append(helper.make_node("Tanh", *ends, f"tanh{number}"))
        else:
            weights.append(onnx.numpy_helper.from_array(np.float32([number / length]), f"w{number}"))
            nodes.append(helper.make_node("Add", [*ends[0], f"w{number}"], ends[1], f"add{number}"))
    weights.append(onnx.numpy_helper.from_array(np.ones(4, np.float32), "bias"))
    ends = [[helper.make_tensor_value_info(f"v{number}", TensorProto.FLOAT, [1, 2, 4])] for number in (0, length)]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "chain", *ends, weights), opset_imports=opsets, ir_version=8), path
    )


def scaling_row(folder, length):
    path = str(Path(folder, f"{length}.onnx"))
    chain(path, length)
    start = time.perf_counter()
    done = subprocess.run([*DOCTOR, "check", path, *TARGET, "--json"], capture_output=True, check=False)
    seconds = time.perf_counter() - start
    named = sum(len(finding["nodes"]) for finding in json.loads(done.stdout)["findings"])
    return f"{length:,}", f"{named} of {length // 1000}", f"{seconds:.1f} s", f"{1000 * seconds / length:.2f} ms"


with tempfile.TemporaryDirectory() as scratch:
    minilm = shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), scratch)
    lint = [sys.argv[1] if sys.argv[1:] else "polygraphy", "check", "lint", minilm]
    ours, theirs = in_turns([*DOCTOR, "check", minilm, *TARGET], lint, rounds=5)
    report("`doctor check` on MiniLM", ours, "`polygraphy check lint`", theirs)
    print()
    table(
        ("Nodes", "Culprits named", "Time", "A node"), *(scaling_row(scratch, length) for length in (10_000, 100_000))
    )
