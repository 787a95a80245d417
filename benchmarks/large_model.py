"""Check and repair a faulty model with 2.4 GB of external weights, and watch all the processes' memory."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper
from timing import DOCTOR, table, watched

WIDTH, LAYERS = 4096, 36
SIZE = LAYERS * WIDTH * WIDTH * 4


def write_model(folder):
    nodes, weights, random = [], [], np.random.default_rng(0)
    with open(folder / "weights.bin", "wb") as file:
        for layer in range(LAYERS):
            weights.append(
                TensorProto(
                    name=f"w{layer}",
                    data_type=TensorProto.FLOAT,
                    dims=[WIDTH, WIDTH],
                    data_location=TensorProto.EXTERNAL,
                )
            )
            for key, value in (("location", "weights.bin"), ("offset", file.tell()), ("length", SIZE // LAYERS)):
                weights[-1].external_data.add(key=key, value=str(value))
            (random.standard_normal((WIDTH, WIDTH), dtype=np.float32) / np.float32(WIDTH**0.5)).tofile(file)
            nodes.append(helper.make_node("MatMul", [f"v{layer}", f"w{layer}"], [f"v{layer + 1}"], f"layer{layer}"))
    weights.append(onnx.numpy_helper.from_array(np.ones(WIDTH, np.float32), "bias"))
    nodes.append(helper.make_node("BiasAdd", [f"v{LAYERS}", "bias", "v0"], ["y"], "residual", domain="com.microsoft"))
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 2, WIDTH])] for name in ("v0", "y")]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(nodes, "large", *ends, weights), opset_imports=opsets, ir_version=8)
    (folder / "large.onnx").write_bytes(model.SerializeToString())


def row(folder, *arguments):
    seconds, most, _ = watched([*DOCTOR, *arguments], folder)
    return f"`doctor {' '.join(arguments)}`", f"{seconds:.0f} s", f"{most / 1e9:.1f} GB", f"{most / SIZE:.2f}×"


with tempfile.TemporaryDirectory() as scratch:
    write_model(Path(scratch))
    commands = (
        ("check", "large.onnx"),
        ("repair", "large.onnx", "-o", "mended.onnx"),
        ("check", "mended.onnx"),
        ("repair", "large.onnx", "-o", "half.onnx", "--dtype", "float16"),
    )
    table(
        ("Command", "Time", "Peak", "Of the model's size"),
        *(row(scratch, *command) for command in commands),
    )
