"""Paths that give up no precision, and the reason why a lower precision gains nothing."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest

import doctor as library

ORT = ("--backend", "onnxruntime")
ENCODER = """
import torch
class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.first, self.last = torch.nn.Embedding(50, 64), torch.nn.LayerNorm(64), torch.nn.LayerNorm(64)
        self.query, self.key, self.value, self.out = (torch.nn.Linear(64, 64) for _ in range(4))
    def heads(self, x):
        return x.view(x.size()[:-1] + (4, 16)).permute(0, 2, 1, 3)
    def forward(self, input_ids, attention_mask):
        x, mask = self.first(self.table(input_ids)), (1.0 - attention_mask[:, None, None, :].float()) * -10000.0
        query, key, value = (self.heads(layer(x)) for layer in (self.query, self.key, self.value))
        mixed = ((query @ key.transpose(-1, -2) / 4 + mask).softmax(-1) @ value).permute(0, 2, 1, 3).contiguous()
        return self.last(self.out(mixed.view(mixed.size()[:-2] + (64,))) + x)
def build():
    torch.manual_seed(0)
    return Layer().eval(), (torch.randint(50, (2, 12)), (torch.arange(12) < torch.tensor([[12], [7]])).long())
"""
LARGE = """
import torch
def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(1500, 1500), torch.nn.GELU()).eval(), torch.randn(4, 1500)
"""


def truth(path, x):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]


def path_of(said, name):
    return next(path for path in said["paths"] if path["id"] == name)


def test_a_graph_is_compiled_for_its_one_size_and_still_takes_others(run, model, data, normal, out, snr):
    """What depends on the input's size alone is most of its work."""
    body = """size = Shape(x)  ones = ConstantOfShape<value = float[1] {1.0}>(size)
        tall = Tile(ones, repeats)  a = MatMul(tall, w)  b = Tanh(a)  c = MatMul(b, w)
        bias = ReduceMean<axes = [0]>(c)  y = Add(x, bias)"""
    text = f"m (float[N, 256] x) => (float[N, 256] y) {{ {body} }}"
    path = model(text, w=normal(256, 256) / 16, repeats=np.int64([200, 1]))
    said = run("optimize", path, "-o", out, "--inputs", data(), "--backend", "onnxruntime", "--dtype", "fp32")
    assert said["chosen"]["id"] == "onnxruntime/cpu/float32#tuned"
    assert json.loads((out / "manifest.json").read_text())["settings"]["usual_sizes"] == {"N": 4}
    result = library.load(out)
    assert all(snr(truth(path, x), result(x=x)["y"]) > 100 for x in (normal(4, 256), normal(7, 256), normal(4, 256)))


def test_fused_attention_is_right_with_padding_on_the_left(run, tmp_path, out):
    (tmp_path / "encoder.py").write_text(ENCODER)
    said = run("optimize", f"{tmp_path}/encoder.py:build", "-o", out, *ORT, "--dtype", "fp32")
    tuned = path_of(said, "onnxruntime/cpu/float32#tuned")
    assert (tuned["status"], tuned["steps"][-1]) == ("ok", "attention fused")


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_torch_compile_is_tried_where_torch_is_the_best(run, tmp_path, out):
    (tmp_path / "large.py").write_text(LARGE)
    said = run("optimize", f"{tmp_path}/large.py:build", "-o", out, "--backend", "torch", "--dtype", "fp32")
    compiled = path_of(said, "torch/cpu/float32#compiled")
    assert (compiled["status"], compiled["snr_db"] > 80) == ("ok", True)


def test_a_size_that_is_served_hides_no_emulation(run, mlp, data, out):
    arguments = "optimize", mlp, "-o", out, "--inputs", data(), *ORT, "--dtype", "fp16"
    assert run(*arguments, "--shape", "x=9x256")["chosen"]["runs_as"] == run(*arguments)["chosen"]["runs_as"]


def test_a_lower_precision_that_gains_nothing_says_why(run, model, data, normal, out, monkeypatch):
    monkeypatch.setattr("doctor.evaluation.load.LoadMeter.is_machine_busy", lambda *_: False)  # other tests run too
    monkeypatch.setattr("doctor.evaluation.profiling.LEAST_GAIN", 3)
    body = "a, at = TopK(x, k)  b = Slice(a, from, to, axis)  y = MatMul(b, w)"
    text = f"m (float[64, 4096] x) => (float[64, 64] y) {{ {body} }}"
    path = model(text, k=np.int64([2048]), w=normal(64, 64), **{"from": [0], "to": [64], "axis": [1]})
    said = run("optimize", path, "-o", out, "--inputs", data(16, lambda: {"x": normal(64, 4096)}), *ORT)
    int8 = path_of(said, "onnxruntime/cpu/int8#dynamic")
    assert int8["why_slower"]["cause"] == "elsewhere"
    assert "in TopK" in int8["reason"]
    assert "why_slower" not in path_of(said, "onnxruntime/cpu/float32")
