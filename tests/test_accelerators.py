"""Each of these runs by itself on every accelerator that the machine has, and is skipped where there is none."""

import numpy as np
import pytest

import doctor as library

PLACES = [
    ("torch", "cuda"),
    ("torch", "mps"),
    ("torch", "xpu"),
    ("onnxruntime", "cuda"),
    ("onnxruntime", "tensorrt"),
    ("onnxruntime", "dml"),
    ("openvino", "gpu"),
]
NET = """
import torch
def build():
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.GELU(), torch.nn.Flatten(), torch.nn.Linear(576, 8)
    return torch.nn.Sequential(*layers), torch.randn(2, 3, 8, 8)
"""


# The CPU goes through the same lines, so that they are known to work before a GPU ever meets them.
@pytest.fixture(params=[("torch", "cpu"), *PLACES], ids="/".join)
def place(request, overview):
    backend, device = request.param
    listed = overview.json["environment"]["backends"][backend]["devices"]
    if not any(one["name"] == device and not one["problem"] for one in listed):
        pytest.skip(f"{backend} has no working {device} here")
    return backend, device


def test_the_core_cells(place, overview):
    own = [cell for cell in overview.cells.values() if (cell["backend"], cell["device"]) == place]
    assert not [cell["id"] for cell in own if cell["status"] == "error"]
    assert {cell["status"] for cell in own if cell["op"] == "conv2d" and cell["dtype"] != "bfloat16"} <= {
        "ok",
        "emulated",
    }


def test_optimize_in_float16(place, doctor, tmp_path):
    (tmp_path / "net.py").write_text(NET)
    filters = "--backend", place[0], "--device", place[1], "--dtype", "float16"
    done = doctor("optimize", "net.py:build", "-o", "out", *filters, "--json", cwd=tmp_path)
    assert done.json["chosen"]["id"] == f"{place[0]}/{place[1]}/float16"
    assert done.json["chosen"]["snr_db"] > 40
    assert library.load(tmp_path / "out")(input=np.ones((5, 3, 8, 8)))["output"].shape == (5, 8)


def test_preflight(place):
    if place[0] != "torch":
        pytest.skip("it is for torch's devices")
    scope = {}
    exec(NET, scope)
    assert library.preflight(*scope["build"](), dtype="float16", device=place[1]).ok
