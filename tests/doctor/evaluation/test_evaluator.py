"""One engine: on one model, the commands give one verdict."""

import subprocess
import sys

import numpy as np
import pytest

from matrix.executor import Executor
from probes.api.errors import BackendError
from probes.api.outcome import Status
from probes.runtime.sweep import jobs

#: In float16 the product overflows, and the division brings it back. A CPU that computes in float32 hides that.
OVERFLOWS = "g (float[n, 8] x) => (float[n, 8] y) { p = MatMul(x, w)  y = Div(p, k) }"
#: An export keeps only the branch that the example took, and numpy keeps it from being scripted.
BRANCHES = """
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        return x.sin() if x.numpy().sum() > 0 else x.cos()
def build():
    return Net(), torch.randn(4, 3)
"""


def test_an_overflow_fails_its_path_in_both(run, model, normal, tmp_path):
    path = model(OVERFLOWS, w=1e5 * normal(8, 8), k=np.float32(1e5))
    target = ("--backend", "openvino", "--device", "cpu", "--dtype", "float16")
    for said in (run("check", path, *target), run("optimize", path, *target, "-o", tmp_path / "out")):
        assert (said.code, said.statuses["openvino/cpu/float16"]) == (1, "wrong")
        assert "p" in said.blamed["float16-overflow"]


def test_a_forgotten_branch_fails_its_path_in_both(run, tmp_path):
    (tmp_path / "net.py").write_text(BRANCHES)
    arguments = (f"{tmp_path / 'net.py'}:build", "--backend", "onnxruntime", "--device", "cpu", "--dtype", "float32")
    assert run("check", *arguments).statuses["onnxruntime/cpu/float32"] == "wrong"
    said = run("optimize", *arguments, "-o", tmp_path / "out")
    assert (said.code, said.statuses["onnxruntime/cpu/float32"]) == (1, "wrong")


@pytest.mark.parametrize("command", [("check",), ("optimize", "-o", "out"), ("repair", "-o", "out.onnx")])
def test_the_command_itself_imports_no_backend(model, normal, tmp_path, command):
    path = model("g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    code = (
        "import sys; from doctor.cli import main; assert main(sys.argv[1:]) == 0\n"
        "assert not {'torch', 'onnxruntime', 'openvino', 'nncf', 'coremltools'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, *command, path], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_int8_that_needs_all_8_bits_gets_one_verdict(run, model, normal, tmp_path):
    """One large row sets the scales, and leaves the others 17 dB in 7 bits and 23 dB in 8."""
    weight = normal(256, 256)
    weight[0] = 32
    path = model("g (float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=weight)
    (tmp_path / "data").mkdir()
    for number in range(16):
        np.savez(tmp_path / "data" / f"{number}.npz", x=normal(8, 256) * (np.arange(256) > 0))
    arguments = (path, "--inputs", tmp_path / "data", "--backend", "onnxruntime", "--device", "cpu", "--dtype", "int8")
    assert run("check", *arguments).code == run("optimize", *arguments, "-o", tmp_path / "out").code


def test_a_first_output_of_texts_is_verified_like_any_other(run, model, normal, tmp_path):
    text = """g (float[n, 8] x) => (string[n] label, float[n, 2] p) {
        p = MatMul(x, w)
        top = ArgMax<axis = 1, keepdims = 0>(p)
        label = ai.onnx.ml.CategoryMapper<cats_int64s = [0, 1], cats_strings = ["no", "yes"]>(top)
    }"""
    arguments = (model(text, w=normal(8, 2)), "--backend", "onnxruntime", "--device", "cpu")
    assert run("optimize", *arguments, "--dtype", "float32", "-o", tmp_path / "out")["chosen"]["snr_db"] > 100
    assert run("repair", *arguments, "-o", tmp_path / "out.onnx")["snr_db"] > 100


def test_a_float16_sweep_that_does_not_finish_is_no_tick(check, model, normal, monkeypatch):
    usual = Executor.run

    def hanging(self, function, *arguments):
        if function is jobs.culprits:
            raise BackendError(Status.TIMEOUT, "run", "no answer in 600 s")
        return usual(self, function, *arguments)

    path = model("g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    assert check(path, "--dtype", "float16").code == 0
    monkeypatch.setattr(Executor, "run", hanging)
    said = check(path, "--dtype", "float16")
    assert (said.code, said.statuses["onnxruntime/cpu/float16"]) == (1, "timeout")


def test_a_float16_model_is_native_or_emulated_alike_in_both(run, model, normal, tmp_path):
    """Compiled for a fixed size, the cast of its output looks like a layer that computes in float16."""
    path = model("g (float16[n, 64] x) => (float16[n, 64] y) { y = MatMul(x, w) }", w=normal(64, 64, dtype="float16"))
    target = ("--backend", "openvino", "--device", "cpu")
    checked, optimized = run("check", path, *target), run("optimize", path, *target, "-o", tmp_path / "out")
    assert checked.statuses == optimized.statuses == run("check", tmp_path / "out").statuses


def test_an_emulated_path_under_native_is_a_no_and_not_a_usage_error(check, model, normal):
    path = model("g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    said = check(path, "--dtype", "float16", "--native")
    assert (said.code, said.statuses["onnxruntime/cpu/float16"]) in [(1, "emulated"), (0, "ok")]


def test_a_result_that_takes_texts_is_checked_on_texts(run, model, tmp_path):
    path = model("g (string[n] x) => (string[n] y) { y = Identity(x) }")
    assert run("optimize", path, "--backend", "onnxruntime", "--device", "cpu", "-o", tmp_path / "out").code == 0
    assert run("check", tmp_path / "out").code == 0
