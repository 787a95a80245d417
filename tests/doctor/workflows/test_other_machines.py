"""``--for``: answers for a machine that is not here, from its report or from a built-in table."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import doctor as library
from matrix import target_machine
from matrix.catalog import Catalog

MODELS = """
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.conv, self.pool, self.last = nn.Conv3d(2, 4, 3), nn.AvgPool3d(2), last
    def forward(self, x):
        return self.last(self.pool(self.conv(x)))
def made(last):
    return Net(last), torch.randn(1, 2, 6, 6, 6)
def pooled():
    return made(lambda x: x.erfc())
def left_behind():
    return made(lambda x: x + torch.ones(2))
def names_cuda():
    return made(lambda x: x + torch.ones(2).cuda())
def wide():
    return nn.Linear(4, 4).double(), torch.randn(2, 4).double()
"""
TRAINING = """import torch
device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
model = torch.nn.Linear(4, 3).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(5):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        scores = model(torch.randn(8, 4).to(device))
    loss = torch.nn.functional.cross_entropy(scores, torch.zeros(8, dtype=torch.long, device=scores.device))
    print(loss.detach().double().item(), scores.detach().float().cpu().numpy().shape)
    loss.backward()
    optimizer.step()
"""
MIXED_PRECISION = """import torch
from torch.utils.checkpoint import checkpoint
x, layer = torch.randn(4, 8).cuda(), torch.nn.Linear(8, 8).cuda()
torch.save(x, "x.pt")
checkpoint(layer, torch.load(f="x.pt") + x, use_reentrant=False).sum().backward()
with torch.autocast("cuda"):
    assert layer(x.half()).dtype == torch.float16
torch.cuda.synchronize()
layer.half().zero_grad()
optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler("cuda", init_scale=2)
scaler.scale(layer(x.half()).mean()).backward()
scaler.step(optimizer)
torch.cuda.get_device_properties(0)
"""


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function, self.plain = nn.Linear(4, 4), function, torch.ones(4)
        self.register_buffer("registered", torch.ones(4))

    def forward(self, x):
        return self.function(self, self.linear(x))


def there(function, machine="cuda", **options):
    return library.preflight(Calls(function), torch.randn(3, 4), machine=machine, **options)


def errors(result):
    return [finding.id for finding in result.findings if finding.severity == "error"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "net.py").write_text(MODELS)
    return tmp_path


def save_dense(path, opset=17, ir=8, activation="Relu"):
    weight = numpy_helper.from_array(np.random.default_rng(0).normal(size=(64, 64)).astype("float32"), "w")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"], "dense"), helper.make_node(activation, ["h"], ["y"], "last")]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, 64]) for name in "xy")
    graph = helper.make_graph(nodes, "dense", [x], [y], [weight])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir), path)
    return path


@pytest.fixture(scope="module")
def old_report(doctor, stack, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "old.json"
    ops = "conv3d,avg_pool3d,matmul,relu,conv_integer"
    doctor("matrix", "--python", stack("2023"), "--backend", "torch,onnxruntime", "--op", ops, "--report", path)
    return path


def test_a_report_names_each_op_that_would_fail_and_each_that_is_unknown(doctor, folder, old_report):
    flags = "--for", old_report, "--backend", "torch", "--dtype", "float16", "--json"
    result = doctor("check", "net.py:pooled", *flags, cwd=folder)
    failing, (path,) = result.findings["would-fail"], result.json["paths"]
    assert (result.code, path["status"], path["basis"]) == (1, "unsupported", "reported")
    assert (failing["nodes"], failing["where"]) == (["conv", "pool"], [{"file": "net.py", "line": 9}])
    assert "run it in float32 (checked there)" in failing["fix"]
    assert (path["unknown"], "erfc" in result.findings["op-unknown"]["cause"]) == (["erfc in float16"], True)


def test_a_report_knows_the_newest_opset_of_its_runtime(doctor, tmp_path, old_report):
    flags = "--for", old_report, "--dtype", "float32", "--json"
    assert doctor("check", save_dense(tmp_path / "old.onnx"), *flags).code == 0
    result = doctor("check", save_dense(tmp_path / "new.onnx", 21, 10), *flags)
    assert (result.code, "the runtime takes up to" in result.findings["version-too-new"]["cause"]) == (1, True)


def test_cuda_takes_what_this_cpu_lacks_and_is_never_ok(doctor, folder):
    result = doctor("check", "net.py:pooled", "--for", "cuda", "--dtype", "float16", "--json", cwd=folder)
    assert (result.code, result.json["machine"]["basis"]) == (0, "declared")
    assert result.cells["torch/cuda/float16/avg_pool3d"]["status"] == "unverified"
    assert {(one["status"], one["basis"]) for one in (*result.json["paths"], *result.json["cells"])} == {
        ("unverified", "declared")
    }


def test_cuda_refuses_a_tensor_that_is_made_on_the_cpu(doctor, folder):
    result = doctor("check", "net.py:left_behind", "--for", "cuda", "--dtype", "float32", "--json", cwd=folder)
    assert (result.code, result.findings["device-mismatch"]["where"][0]) == (1, {"file": "net.py", "line": 15})


def test_a_model_that_names_the_device_needs_none_here(doctor, folder):
    result = doctor("check", "net.py:names_cuda", "--for", "cuda", "--dtype", "float32", "--json", cwd=folder)
    assert (result.code, result.json["chosen"]["status"]) == (0, "unverified")


def test_mps_refuses_a_model_in_float64_unless_it_is_cast(doctor, folder):
    results = [
        doctor("check", "net.py:wide", "--for=mps", *dtype, cwd=folder)
        for dtype in ((), ["--dtype=float64"], ["--dtype=float32"])
    ]
    assert [(one.code, "MPS has no float64" in one.out) for one in results] == [(1, True), (1, True), (0, False)]


def test_the_weights_type_picks_the_cell_of_an_integer_op(doctor, tmp_path, old_report):
    node = helper.make_node("ConvInteger", ["x", "w"], ["y"])
    x, y = (
        helper.make_tensor_value_info("x", TensorProto.UINT8, [1, 1, 2, 2]),
        helper.make_tensor_value_info("y", TensorProto.INT32, None),
    )
    graph = helper.make_graph([node], "one", [x], [y], [numpy_helper.from_array(np.ones((1, 1, 1, 1), "int8"), "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), tmp_path / "m.onnx")
    result = doctor("check", tmp_path / "m.onnx", "--for", old_report, "--json")
    assert result.findings["would-fail"]["evidence"] == ["onnxruntime/cpu/int8/conv_integer"]


def test_run_plays_cudas_autocast_scaler_and_checkpoints(doctor, tmp_path):
    (tmp_path / "train.py").write_text(MIXED_PRECISION)
    result = doctor("run", "--for", "a100", "--json", "train.py", cwd=tmp_path)
    found = {one["id"]: one["where"][0]["line"] for one in result.json["findings"] if one["id"] != "op-unknown"}
    assert found == {"scaler-with-float16": 12, "not-examined": 13}


def test_a_graph_is_judged_for_the_provider_there(doctor, tmp_path):
    result = doctor("check", save_dense(tmp_path / "m.onnx", activation="Tan"), "--for", "a100", "--json")
    assert (result.code, result.findings["cpu-fallback"]["nodes"]) == (0, ["last"])
    assert {path["device"] for path in result.json["paths"]} == {"cuda"}


@pytest.mark.parametrize(
    ("function", "found"),
    [
        (lambda net, x: x + torch.arange(4), ["device-mismatch"]),
        (lambda net, x: x * net.plain, ["device-mismatch"]),
        (lambda net, x: x + x.cpu(), ["device-mismatch"]),
        (lambda net, x: torch.cat([x, torch.from_numpy(np.ones((1, 4), "float32"))]), ["device-mismatch"]),
        (lambda net, x: torch.ones(5, 4)[x.argmax(1)], ["device-mismatch"]),
        (lambda net, x: x + x[x.sum().item() * 0 == 0].numpy().mean(), ["not-for-numpy"]),
        (lambda net, x: x.to("mps"), ["device-unavailable"]),
        (lambda net, x: net.linear(x.type(torch.FloatTensor)), ["device-mismatch"]),
        (lambda net, x: x + torch.randn(4, device=x.device, generator=torch.Generator()), ["device-mismatch"]),
        (lambda net, x: pack_padded_sequence(x, torch.ones(4, dtype=int, device=x.device))[0], ["needs-cpu"]),
        (lambda net, x: pad_packed_sequence(pack_padded_sequence(x, torch.ones(4, dtype=int)))[0] + x[:1], []),
        (lambda net, x: x + net.plain.type(x.type()) + net.plain.type(torch.cuda.FloatTensor), []),
        (lambda net, x: x + x.numpy(force=True).sum() + torch.tensor([x.sum(), x.mean()]).numpy().sum(), []),
        (lambda net, x: x * net.registered + torch.tensor(2.0) + x.cpu().numpy().mean(), []),
        (lambda net, x: x + torch.ones(4, device=x.device) + torch.ones(4).to(x) + net.plain.type_as(x), []),
        (lambda net, x: x + x.new_tensor([1, 2, 3, 4]) + x.new_ones(4) + torch.ones_like(x), []),
        (lambda net, x: x + (net.plain.cuda() if x.is_cuda else net.plain) + net.plain.to(x.device.type), []),
        (lambda net, x: x[torch.tensor([0, 2])][:, [0, 1]] + x[x.nonzero()[:2, 0], :2], []),
        (lambda net, x: nn.functional.one_hot(x.argmax(1), 4) + nn.GRU(4, 4).to(x.device)(x)[0], []),
    ],
)
def test_where_the_tensors_would_be(function, found):
    assert [finding.id for finding in there(function).findings if finding.id != "op-unknown"] == found


def test_code_that_needs_the_real_device_is_no_fault_and_is_told():
    result = there(lambda net, x: x + torch.rand(4, generator=torch.Generator(x.device), device=x.device))
    assert (errors(result), "not-examined" in [finding.id for finding in result.findings]) == ([], True)


def test_a_dtype_that_the_device_lacks():
    assert errors(there(lambda net, x: x.double().erfc().float(), "mps")) == ["would-fail"]
    assert errors(there(lambda net, x: x.to(torch.float32 if x.is_mps else torch.float64), "mps")) == []
    assert errors(there(lambda net, x: x.cpu().double(), "mps")) == []
    assert [bool(there(lambda net, x: x, gpu, dtype="bfloat16")) for gpu in ("t4", "a100")] == [False, True]


def test_float16_ranges_are_run_here():
    assert errors(there(lambda net, x: (x * 1e4).square(), dtype="float16")) == ["float16-overflow"]


def test_a_kernel_that_cuda_lacks_in_a_function_that_this_cpu_refuses_too():
    result = there(lambda net, x: torch.fft.rfft(x).real, dtype="bfloat16")
    assert (errors(result), result.paths[0].status, result.paths[0].basis) == (
        ["would-fail"],
        "unsupported",
        "declared",
    )


def test_run_lists_a_scripts_lines_that_would_fail(doctor, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)

    def lines(machine):
        result = doctor("run", "--for", machine, "--json", "train.py", cwd=tmp_path)
        found = sorted(one["where"][0]["line"] for one in result.json["findings"] if one["severity"] == "error")
        assert (result.code, result.json["steps"]) == (int(bool(found)), 3)
        return found

    assert [lines(machine) for machine in ("cuda", "t4", "mps")] == [[], [7, 8, 10], [9]]


@pytest.mark.parametrize(("machine", "path"), [("cuda", "onnxruntime/cuda/float16"), ("avx2", "onnxruntime/cpu/int8")])
def test_optimize_builds_for_there_and_claims_no_speed(doctor, tmp_path, machine, path):
    np.save(tmp_path / "x.npy", np.random.default_rng(1).normal(size=(40, 4, 64)).astype("float32"))
    flags = "--inputs", tmp_path / "x.npy", "--backend", "onnxruntime", "--for", machine, "-o", tmp_path / "out"
    chosen = doctor("optimize", save_dense(tmp_path / "m.onnx"), *flags, "--json").json["chosen"]
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert (chosen["id"].partition("#")[0], chosen["status"], chosen["snr_db"] > 20) == (path, "unverified", True)
    for figures in (chosen, manifest["measurements"]):
        assert not any(figures.get(name) for name in ("milliseconds", "speedup", "median_ms"))
    assert (manifest["made_for"]["name"], manifest["path"]["status"]) == (machine, "unverified")
    assert ("CUDAExecutionProvider" in manifest["settings"]["providers"]) == (machine == "cuda")
    if machine == "avx2":
        stored = map(numpy_helper.to_array, onnx.load(tmp_path / "out" / manifest["model"]).graph.initializer)
        assert max(np.abs(one.astype(int)).max() for one in stored if one.dtype == np.int8 and one.ndim == 2) <= 64


def test_the_matrix_of_another_machine_gates_too(doctor):
    def required(cell):
        return doctor("matrix", "--for", "T4", "--op", cell.rpartition("/")[2], "--require", cell, "--json")

    cells = "torch/cuda/float16/conv2d", "torch/cuda/bfloat16/conv2d", "torch/cuda/float32/fold"
    assert [required(cell).code for cell in cells] == [0, 1, 1]
    assert doctor("matrix", "--for", "ios17", "--op", "add", "--require", "coreml/cpu/float16/add").code == 0
    overview = doctor("--for", "mps", "--json")
    assert overview.code == 0
    assert "ok" not in {one["status"] for one in (*overview.json["cells"], *overview.json["paths"])}


def test_what_is_no_machine_exits_2_with_the_cause(doctor, tmp_path):
    (tmp_path / "theirs.json").write_text('{"name": "a package"}')
    doctor("explain", "-", "--no-run", "--report", tmp_path / "empty.json", stdin="nothing")
    doctor("--for", "cuda", "--report", tmp_path / "predicted.json")
    report = doctor("matrix", "--backend", "onnxruntime", "--op", "add", "--json").json
    (tmp_path / "damaged.json").write_text(json.dumps({**report, "cells": [{"id": "add", "status": "ok"}]}))
    for name, cause in {
        "a1000": "Did you mean 'a100'",
        "absent.json": "absent.json",
        "theirs.json": "is not a report",
        "empty.json": "holds no cells",
        "predicted.json": "only predictions",
        "damaged.json": "damaged",
    }.items():
        result = doctor("matrix", "--for", name, cwd=tmp_path)
        assert (result.code, cause in result.err) == (2, True), result.err


@pytest.mark.parametrize("name", sorted(path.stem for path in target_machine.FOLDER.glob("*.json")))
def test_a_built_in_table_has_only_todays_cells(name):
    catalog, table = Catalog(), json.loads((target_machine.FOLDER / f"{name}.json").read_bytes())
    assert {op.partition("@")[0] for row in table["rows"] for op in row["ops"].split()} <= set(catalog.ops)
    assert target_machine.built_in(name, catalog).backends
