"""The op records, against the real backends."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from matrix.catalog import Catalog
from matrix.selection import checked
from matrix.session import Session
from probes import dtypes, float8
from probes.api.outcome import Cell
from probes.case import Case
from probes.onnx_graph.expression import build
from probes.ops import FAMILIES, OPS
from probes.reproducer import script


@pytest.fixture(scope="module")
def catalog():
    return Catalog()


def test_breadth(catalog):
    def ops_on(backend):
        return {op for op in OPS if catalog.support(op, backend)["dtypes"]}

    assert len(ops_on("torch")) >= 180
    assert len(ops_on("onnxruntime")) >= 150
    assert ops_on("openvino") == ops_on("torch") | ops_on("onnxruntime")
    assert len(ops_on("coreml")) >= 180
    assert len({dtype for op in OPS.values() for dtype in op.dtypes}) >= 9


def test_no_op_is_an_alias():
    assert len(OPS) == sum(map(len, FAMILIES.values()))
    forms = [(op.torch, op.onnx, repr(op.inputs)) for op in OPS.values()]
    assert len(set(forms)) == len(forms)


def test_onnx_reads_the_models_that_we_write_without_it():
    for op in OPS.values():
        if op.onnx:
            model = onnx.load_from_string(build(Case(op, op.dtypes[0])))
            for node in (node for node in model.graph.node if not node.domain):
                schema = onnx.defs.get_schema(node.op_type, op.opset)
                for attribute in node.attribute:
                    assert attribute.type == int(schema.attributes[attribute.name].type), op.name


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_no_false_alarm(doctor, backend):
    cells = doctor("matrix", "--backend", backend, "--device", "cpu", "--json").cells.values()
    assert [cell["id"] for cell in cells if cell["status"] == "error"] == []
    assert [cell["id"] for cell in cells if cell["dtype"] == "float32" and cell["status"] == "wrong"] == []
    assert sum(cell["dtype"] == "float32" and cell["status"] == "ok" for cell in cells) >= 180
    assert all(cell["message"].partition(": ")[2] for cell in cells if cell["status"] == "unsupported")
    assert {cell["dtype"] for cell in cells if cell["status"] == "ok"} >= set(dtypes.ALL) - {"bfloat16"}


def test_every_rewrite_is_right(catalog):
    cells = [
        Cell(backend, "cpu", "float32" if "float32" in support["dtypes"] else support["dtypes"][0], op, "rewrite")
        for backend in ("torch", "onnxruntime")
        for op in OPS
        if "rewrite" in (support := catalog.support(op, backend))["variants"]
    ]
    assert {cell.op for cell in cells} == {name for name, op in OPS.items() if op.rewrite}
    with Session() as session:
        assert [(found.cell.id, found.message) for found in session.outcomes(cells) if found.status != "ok"] == []


@pytest.mark.parametrize("name", [None, "2023"])
def test_torch_verdicts_equal_direct_calls(doctor, stack, name):
    python = stack(name) if name else sys.executable
    cells = doctor("matrix", "--backend=torch", "--device=cpu", "--python", python, "--json").cells
    scripts = {key: _script(cell) for key, cell in cells.items()}
    runner = Path(__file__).parents[1] / "run_scripts.py"
    done = subprocess.run([python, "-I", runner], input=json.dumps(scripts), capture_output=True, text=True, check=True)
    direct = json.loads(done.stdout.splitlines()[-1])
    assert len(direct) > 1000
    assert {
        key: (status, cells[key]["status"]) for key, (status, _) in direct.items() if status != cells[key]["status"]
    } == {}
    for key, (status, message) in direct.items():
        if status == "unsupported" and cells[key]["op"] in OPS:
            assert message[:60] == cells[key]["message"][:60]


def _script(cell):
    return script(Cell(cell["backend"], cell["device"], cell["dtype"], cell["op"]))


def test_a_broken_kernel_is_wrong(doctor, in_workers):
    env = in_workers("""
        import torch
        F = torch.nn.functional
        conv2d, gelu = F.conv2d, F.gelu
        F.conv2d = lambda x, *rest, **named: conv2d(x, *rest, **named) * (1.05 if x.dtype == torch.half else 1)
        F.gelu = lambda x: gelu(x, approximate="tanh")
        F.softmax = lambda x, dim: x * float("nan")
        F.silu = lambda x: x[:1]
    """)
    result = doctor("matrix", "--backend=torch", "--device=cpu", "--op=conv2d,gelu,softmax,silu", "--json", env=env)
    for name, said in {
        "float16/conv2d": "off by",
        "float32/gelu": "off by",
        "float32/softmax": "NaN",
        "float32/silu": "shape",
    }.items():
        cell = result.cells[f"torch/cpu/{name}"]
        assert (cell["status"], cell["stage"]) == ("wrong", "compare")
        assert said in cell["message"]
    assert result.cells["torch/cpu/float16/conv2d"]["fallback"]["cell"] == "torch/cpu/float32/conv2d"
    assert result.cells["torch/cpu/float32/softmax"]["fallback"] is None
    assert result.findings["op-wrong"]["severity"] == "warning"


def test_low_precision_cells_run_only_when_named(doctor):
    command = "matrix", "--device", "cpu", "--op", "matmul,add", "--json"
    assert not {cell["dtype"] for cell in doctor(*command, "--dtype", "*").cells.values()} & set(dtypes.LOW_PRECISION)
    cells = doctor(*command, "--dtype", "int4,fp8,float8_e5m2").cells
    working = {name for name, cell in cells.items() if cell["status"] in ("ok", "emulated")}
    assert {f"{backend}/cpu/int4/matmul" for backend in ("torch", "onnxruntime", "openvino", "nncf")} <= working
    assert cells["onnxruntime/cpu/float8_e5m2/matmul"]["runs_as"] == "float32"
    assert cells["torch/cpu/float8_e4m3fn/add"]["fallback"]["cell"] == "torch/cpu/bfloat16/add"
    assert not [name for name, cell in cells.items() if cell["status"] in ("wrong", "error")]


@pytest.mark.parametrize("dtype", dtypes.FLOAT8)
def test_float8_is_rounded_and_stored_as_torch_does(dtype):
    import torch

    values = np.random.default_rng(0).standard_normal(2000).astype("float32") * np.logspace(-2, 2, 2000, dtype="f")
    own = torch.tensor(values).to(getattr(torch, dtype))
    assert np.array_equal(float8.rounded(values, dtype), own.float())
    assert np.array_equal(float8.encode(values, dtype), own.view(torch.uint8))


def test_an_op_by_its_name_in_torch_or_onnx(catalog):
    names = {
        "torch.nn.functional.scaled_dot_product_attention": "attention",
        "torch.linalg.inv": "inv",
        "aten::addmm": "matmul",
        "F.interpolate": "resize",
        "torch.cat": "concat",
        "nn.LayerNorm": "layer_norm",
        "torch.nn.GroupNorm": "group_norm",
        "Conv2d": "conv2d",
        "LayerNormalization": "layer_norm",
        "Gemm": "linear",
        "Mod": "fmod",
        "torch.linalg.norm": "l2_norm",
        "Gather": "embedding",
        "gather": "gather",
        "com.microsoft.NhwcConv": "nhwc_conv",
    }
    assert {name: checked("op", name, catalog) for name in names} == names
