"""torch 2.16 no longer offers TorchScript, and keeps the tracer for its old ONNX exporter. That too will go."""

import pytest

NOT_OFFERED = """
    import torch
    for name in ("trace", "trace_module", "script", "freeze", "save", "load"):
        vars(torch.jit).pop(name, None)
"""
GONE = f"""{NOT_OFFERED}
    del torch.jit._trace.trace, torch.jit._get_trace_graph
"""
MODELS = """
import torch
from torch import nn
def plain():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(144, 8)).eval(), torch.randn(2, 3, 8, 8)
class Gate(nn.Module):
    def forward(self, x):
        return x * 2 if x.abs().max() > 500 else x + 1
def gate():
    return Gate(), torch.randn(2, 4)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "net.py").write_text(MODELS)
    return tmp_path


def test_every_backend_is_reached_by_torch_export(doctor, in_workers, folder):
    command = "check", "net.py:plain", "--device", "cpu", "--dtype", "float32", "--json"
    paths = {path["backend"]: path for path in doctor(*command, cwd=folder, env=in_workers(GONE)).json["paths"]}
    assert [paths[name]["status"] for name in ("torch", "onnxruntime", "openvino")] == ["ok"] * 3
    assert paths["coreml"]["status"] in ("unverified", "ok")
    assert "dynamo=True" in paths["onnxruntime"]["code"]


def test_a_torch_result_is_an_exported_program(doctor, in_workers, folder):
    command = "optimize", "net.py:plain", "-o", "out", "--backend", "torch", "--device", "cpu", "--dtype", "float32"
    assert doctor(*command, cwd=folder, env=in_workers(NOT_OFFERED)).code == 0
    assert (folder / "out" / "model.pt2").exists()


def test_a_branch_is_found_as_long_as_the_old_exporter_would_freeze_it(doctor, in_workers, folder):
    command = "check", "net.py:gate", "--backend", "onnxruntime", "--device", "cpu", "--dtype", "float32", "--json"
    result = doctor(*command, cwd=folder, env=in_workers(NOT_OFFERED))
    assert (result.code, result.findings["frozen-branch"]["where"][0]["line"]) == (1, 8)
