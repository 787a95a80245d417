"""A backend is one folder: in a copy of the source that has one more, every command uses it."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import doctor as library
import matrix
import probes

MODEL = '<ir_version: 8, opset_import: ["": 17]> g (float[batch, 4] x) => (float[batch, 4] y) { y = Tanh(x) }'
ONLY = ("--backend", "reference")


@pytest.fixture(scope="module")
def extended(doctor, tmp_path_factory):
    """The command, from that copy."""
    folder = tmp_path_factory.mktemp("source")
    for package in (library, matrix, probes):
        shutil.copytree(package.__path__[0], folder / package.__name__)
    shutil.copytree(Path(__file__).with_name("reference"), folder / "probes" / "backends" / "reference")
    onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")
    return lambda *arguments: doctor(*arguments, "--json", cwd=folder)


def test_matrix(extended):
    cells = extended("matrix", *ONLY, "--op", "matmul,softmax,nhwc_conv").cells
    statuses = {cell["op"]: cell["status"] for cell in cells.values()}
    assert statuses == {"matmul": "ok", "softmax": "ok", "nhwc_conv": "unsupported"}


def test_check(extended):
    result = extended("check", "model.onnx", *ONLY, "--backend", "onnxruntime", "--device", "cpu")
    path = next(path for path in result.json["paths"] if path["id"] == "reference/cpu/float32")
    assert (path["status"], path["snr_db"] > 100) == ("ok", True)


def test_optimize_and_its_folder(extended, tmp_path):
    assert extended("optimize", "model.onnx", *ONLY, "-o", tmp_path / "out").json["chosen"]["backend"] == "reference"
    assert json.loads((tmp_path / "out" / "manifest.json").read_bytes())["runtime"] == "reference"
    x = np.linspace(-2, 2, 12, dtype="float32").reshape(3, 4)
    assert np.allclose(runpy.run_path(str(tmp_path / "out" / "run.py"))["load"]()(x=x)["y"], np.tanh(x))
    assert extended("check", tmp_path / "out").json["chosen"]["id"] == "reference/cpu/float32"
