"""How often ``check --for`` agrees with running there: ``python benchmarks/other_machines.py PYTHON [REPORT.json]``.

PYTHON is the other machine's interpreter, such as a stack of ``tests/stacks.py`` or a platform of
``tests/platforms.py``. Without a report, its whole matrix is run first.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MODULES = """
import torch
from torch import nn
from torch.nn import functional as F

class Then(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function
    def forward(self, x):
        return self.function(self.layer(x))

def picture(*layers):
    return nn.Sequential(*layers).eval(), torch.randn(2, 3, 8, 8)
def rows(function):
    return Then(nn.Linear(8, 8), function).eval(), torch.randn(4, 8)

torch.manual_seed(0)
def convnet():
    return picture(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4))
def decoder():
    return picture(nn.ConvTranspose2d(3, 8, 2), nn.GroupNorm(2, 8), nn.SiLU(), nn.Upsample(scale_factor=2))
def encoder():
    layers = nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 8), nn.Softmax(-1)
    return nn.Sequential(*layers), torch.randn(2, 5, 8)
def recurrent():
    return Then(nn.LSTM(8, 8), lambda result: result[0]).eval(), torch.randn(5, 2, 8)
def volume():
    return nn.Sequential(nn.Conv3d(2, 4, 3), nn.AvgPool3d(2)).eval(), torch.randn(1, 2, 6, 6, 6)
def spectrum():
    return rows(lambda x: torch.view_as_real(torch.fft.rfft(x)))
def distances():
    return rows(lambda x: torch.cdist(x, x + 1))
def overflows():
    return rows(lambda x: (x * 300).square().sum(-1) / 1e5)
def arithmetic():
    return Then(nn.Identity(), lambda x: x * 2 + x.abs()), torch.randn(4, 8)
"""
DTYPES = "float32,float16,bfloat16"
BACKENDS = "torch,onnxruntime,openvino"
WORKS = ("ok", "emulated", "unverified")


def graph(node, dtype, inputs, weights=(), opset=17, ir=8):
    values = [helper.make_tensor_value_info(name, kind, shape) for name, kind, shape in inputs]
    result = helper.make_tensor_value_info("y", dtype, None)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(
        helper.make_graph([node], "one", values, [result], weights), opset_imports=opsets, ir_version=ir
    )


def graphs():
    def convolution(dtype, op="Conv", **options):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        weight = numpy_helper.from_array(np.linspace(-1, 1, 81).reshape(3, 3, 3, 3).astype(dtype), "w")
        node = helper.make_node(op, ["x", "w"], ["y"], domain="" if op == "Conv" else "com.microsoft")
        return graph(node, kind, [("x", kind, [1, 3, 3, 3])], [weight], **options)

    truths = [(name, TensorProto.BOOL, [4]) for name in "cab"]
    return {
        "half_conv": convolution("float16"),
        "double_conv": convolution("float64"),
        "nhwc_conv": convolution("float32", "NhwcConv"),
        "opset_21": convolution("float32", opset=21, ir=10),
        "bool_where": graph(helper.make_node("Where", list("cab"), ["y"]), TensorProto.BOOL, truths),
    }


def paths(folder, *arguments):
    command = [sys.executable, "-m", "doctor", "check", *arguments, "--backend", BACKENDS, "--dtype", DTYPES, "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    if done.returncode > 1:
        sys.exit(done.stderr.decode())
    return {path["id"]: path for path in json.loads(done.stdout)["paths"] if path["status"] != "skipped"}


def main(python, report=None):
    python = str(Path(python).absolute())
    with tempfile.TemporaryDirectory() as folder:
        if report is None:
            report = Path(folder, "there.json")
            subprocess.run(
                [sys.executable, "-m", "doctor", "matrix", "--python", python, "--report", report], check=False
            )
        Path(folder, "nets.py").write_text(MODULES, "utf-8")
        for name, model in graphs().items():
            onnx.save(model, Path(folder, f"{name}.onnx"))
        functions = [line[4:-3] for line in MODULES.splitlines() if line.startswith("def ") and line.endswith("():")]
        same, cases = {}, [*(f"nets.py:{name}" for name in functions), *(f"{name}.onnx" for name in graphs())]
        failing = 0
        for case in cases:
            ran, predicted = (
                paths(folder, case, "--python", python),
                paths(folder, case, "--for", Path(report).absolute()),
            )
            for name in sorted({*ran, *predicted}):
                there, here = (one.get(name, {"status": "skipped", "reason": ""}) for one in (ran, predicted))
                same[case, name] = (there["status"] in WORKS) == (here["status"] in WORKS)
                failing += there["status"] not in WORKS
                if not same[case, name]:
                    print(f"{case} {name}\n  there: {there['status']}: {there['reason']}", flush=True)
                    print(f"  --for: {here['status']}: {here['reason']}", flush=True)
    pairs = {(case, name.rpartition("/")[2]) for case, name in same}
    differing = {(case, name.rpartition("/")[2]) for (case, name), agrees in same.items() if not agrees}
    print(f"{sum(same.values())} of {len(same)} paths agree. {failing} of the {len(same)} do not work there.")
    print(f"{len(pairs - differing)} of {len(pairs)} pairs of model and dtype agree on every backend.")


if __name__ == "__main__":
    main(*sys.argv[1:])
