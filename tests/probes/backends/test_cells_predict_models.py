"""Our own probe is a suspect too: what a backend's cells say of a dtype must hold for a real model.

``DOCTOR_TEST_CPUS`` adds machines: commands that start the doctor, with ``{}`` for its arguments, and ``;`` between.
"""

import json
import os
import shlex
import subprocess
import sys

import pytest
import torch

MACHINES = {"here": f"{shlex.quote(sys.executable)} -m doctor {{}}"}
MACHINES.update({command: command for command in os.environ.get("DOCTOR_TEST_CPUS", "").split(";") if command})
NET = """
import torch
from torch import nn
def build():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.GELU(), nn.Flatten(2), nn.Linear(36, 64), nn.LayerNorm(64), nn.Linear(64, 8)
    return nn.Sequential(*layers).eval(), torch.randn(2, 3, 8, 8)
"""
#: float32 gives about 130 dB, and float16 at most 75.
ROUNDED_DB = 95


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, scope = tmp_path_factory.mktemp("net"), {}
    (folder / "net.py").write_text(NET)
    exec(NET, scope)
    model, x = scope["build"]()
    torch.onnx.export(model, (x,), folder / "net.onnx", dynamo=False, opset_version=17)
    torch.onnx.export(model.half(), (x.half(),), folder / "half.onnx", dynamo=False, opset_version=17)
    return folder


@pytest.fixture(params=MACHINES)
def paths(request, folder):
    command = MACHINES[request.param]

    def by_dtype(*arguments):
        line = shlex.split(command.format(shlex.join([*arguments, "--device", "cpu", "--timeout", "600", "--json"])))
        done = subprocess.run(line, cwd=folder, capture_output=True, check=False)
        assert done.returncode in (0, 1), done.stderr
        return {path["dtype"]: path for path in json.loads(done.stdout)["paths"]}

    return by_dtype


@pytest.mark.parametrize(
    ("backend", "model", "dtypes"),
    [
        ("openvino", "net.onnx", "float32,float16,bfloat16"),
        ("onnxruntime", "half.onnx", "float16"),
        ("torch", "net.py:build", "float32,float16,bfloat16"),
    ],
    ids=["openvino", "onnxruntime", "torch"],
)
def test_the_cells_say_what_a_model_executes(paths, backend, model, dtypes):
    target = ("--backend", backend, "--dtype", dtypes)
    predicted, real = paths(*target, "--op", "conv2d,matmul,linear,gelu,layer_norm"), paths("check", model, *target)
    for dtype in dtypes.split(","):
        assert (real[dtype]["status"], real[dtype]["runs_as"]) == (
            predicted[dtype]["status"],
            predicted[dtype]["runs_as"],
        )
        if dtype != "float32" and model != "half.onnx":  # the rounding shows it, whatever the runtime reports
            assert (real[dtype]["snr_db"] < ROUNDED_DB) == ((predicted[dtype]["runs_as"] or dtype) != "float32"), dtype
