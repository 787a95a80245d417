"""One engine: on one model, the commands give one verdict."""

import subprocess
import sys

import numpy as np
import pytest

#: In float16 the product overflows, and the division brings it back. A CPU that computes in float32 hides that.
OVERFLOWS = "g (float[n, 8] x) => (float[n, 8] y) { p = MatMul(x, w)  y = Div(p, k) }"
#: The export keeps only the branch that the example took.
BRANCHES = """
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        return x.sin() if len(x) > 1 else x.cos()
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
