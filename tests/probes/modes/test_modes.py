"""Cells with gradients, under autocast, compiled and at the edges."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from matrix.catalog import Catalog
from probes.api.outcome import Cell
from probes.reproducer import script

TORCH = ("matrix", "--backend", "torch", "--device", "cpu", "--json")
#: It runs in a process of its own, since importing op_db changes torch's global settings.
BACKWARD_DTYPES = """
import json
from torch.testing._internal.common_methods_invocations import op_db
print(json.dumps({
    op.name: [str(dtype)[6:] for dtype in op.supported_backward_dtypes("cpu") & op.supported_dtypes("cpu")]
    for op in op_db if not op.variant_test_name
}))
"""
#: Why op_db lists other dtypes than the cells find.
DIFFERENCES = {
    "istft": "op_db names the dtype of its complex input, and a cell that of the two parts",
    "matrix_norm": "op_db means any norm, and the nuclear one has no 16-bit kernel",
    "local_response_norm": "op_db tries three axes, and a picture's four go through avg_pool3d",
}


def as_scripts_show(cells):
    def source(cell):
        mode = cell["mode"].replace("forward", "")
        return script(Cell(cell["backend"], cell["device"], cell["dtype"], cell["op"], mode=mode))

    scripts = json.dumps({name: source(cell) for name, cell in cells.items()})
    command = [sys.executable, "-I", Path(__file__).parents[1] / "run_scripts.py"]
    printed = subprocess.run(command, input=scripts, capture_output=True, text=True, check=True).stdout
    return {name: status for name, (status, _) in json.loads(printed.splitlines()[-1]).items()}


def statuses(cells):
    return {name: cell["status"] for name, cell in cells.items()}


def test_the_backward_cells_agree_with_op_db(doctor):
    cells, ops = doctor(*TORCH, "--mode", "backward").cells, Catalog().ops
    assert {cell["status"] for cell in cells.values() if cell["dtype"] in ("float32", "float64")} == {"ok"}
    assert not {"skipped", "error"} & set(statuses(cells).values())
    listed = json.loads(subprocess.check_output([sys.executable, "-c", BACKWARD_DTYPES]).splitlines()[-1])
    compared, differing = 0, set()
    for cell in cells.values():
        name = ops[cell["op"]]["torch_name"]
        spellings = (f"{module}{name}" for module in ("nn.functional.", "fft.", "linalg.", ""))
        if own := next((one for one in spellings if one in listed), None):
            compared += 1
            if (cell["dtype"] in listed[own]) == (cell["status"] == "unsupported"):
                differing.add(cell["op"])
    assert compared > 600
    assert differing <= set(DIFFERENCES)


def test_a_wrong_gradient_is_found_and_named(doctor, in_workers):
    env = in_workers("""
        import torch
        F = torch.nn.functional
        gelu, linear = F.gelu, F.linear
        F.gelu = lambda x: gelu(x).detach() + x - x.detach()
        F.linear = lambda x, w, b: linear(x, w, b.detach())
    """)
    cells = doctor(*TORCH, "--op", "gelu,linear", "--dtype", "float32", "--mode", "forward,backward", env=env).cells
    assert list(statuses(cells).values()) == ["ok", "wrong", "ok", "wrong"]
    assert "the gradient of b is off" in cells["torch/cpu/float32/linear@backward"]["message"]


def test_autocast_mixes_dtypes_as_a_model_does(doctor, stack):
    command = *TORCH, "--op", "linear,layer_norm", "--mode", "autocast"
    assert set(statuses(doctor(*command).cells).values()) == {"ok"}
    old = doctor(*command, "--python", stack("2023")).cells["torch/cpu/float16/linear@autocast"]
    assert (old["status"], "Disabling autocast" in old["message"]) == ("unsupported", True)
    assert old["fallback"]["verified"]


def test_compile_tells_a_graph_break(doctor, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import doctor\n"
        "OPS = [doctor.Op('branching', {'x': [1.0, 2.0]}, lambda x: x, 'x if x.sum() > 0 else -x', dtypes='float32')]"
    )
    ops = "--op", "branching,silu", "--dtype", "float32", "--probes", tmp_path / "mine.py"
    result = doctor(*TORCH, *ops, "--mode", "compile", "--timeout", 300)
    assert [(cell["status"], cell["runs_as"]) for cell in result.cells.values()] == [
        ("ok", None),
        ("emulated", "eager"),
    ]
    assert "graph-break" in result.findings


def test_the_edges_raise_no_false_alarm(doctor):
    command = "matrix", "--backend", "torch,onnxruntime", "--device", "cpu", "--dtype", "float32,int32", "--json"
    plain, cells = doctor(*command).cells, doctor(*command, "--mode", "edges").cells
    worse = {name: cell for name, cell in cells.items() if cell["status"] != plain[name.split("@")[0]]["status"]}
    assert len(cells) > 500
    assert {cell["op"] for cell in worse.values() if cell["status"] != "unsupported"} <= {"einsum"}
    assert "wrong" not in statuses(worse).values()
    assert all("of shape 0" in cell["message"] for cell in worse.values() if cell["status"] == "unsupported")


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("x.shape[-1] > 32", "shape 4x37"),
        ("not x.is_contiguous()", "strided"),
        ("x.abs().sum() > 1e30", "values up to"),
        ("not x.numel()", "shape 0x6"),
    ],
)
def test_a_kernel_that_fails_only_at_an_edge(doctor, in_workers, fault, said):
    env = in_workers(f"""
        import torch
        torch.nn.functional.relu = lambda x: torch.ones(3) if {fault} else x.relu()
    """)
    cells = doctor(*TORCH, "--op", "relu", "--dtype", "float32", "--mode", "forward,edges", env=env).cells
    assert list(statuses(cells).values()) == ["ok", "wrong"]
    assert said in cells["torch/cpu/float32/relu@edges"]["message"]


def test_openvinos_int64_mod_and_the_reproducers(doctor):
    ops = "--op", "fmod,matmul,max_pool2d", "--dtype", "int64,float32,bfloat16", "--device", "cpu"
    cells = doctor("matrix", *ops, "--backend", "torch,ort,ov", "--mode", "edges,backward,autocast", "--json").cells
    assert cells["openvino/cpu/int64/fmod@edges"]["status"] == "wrong"
    assert cells["onnxruntime/cpu/int64/matmul@edges"]["status"] == "ok"
    assert as_scripts_show(cells) == statuses(cells)


def test_a_mode_runs_only_when_it_is_asked_for(doctor):
    def ids(*flags):
        return list(doctor(*TORCH, "--op", "relu", "--dtype", "float32", *flags).cells)

    plain = "torch/cpu/float32/relu"
    assert ids("--require", "torch/*") == [plain]
    assert ids("--require", f"{plain}@backward") == [plain, f"{plain}@backward"]
    assert ids("--mode", "edges", "--require", plain) == [f"{plain}@edges"]
    assert ids("--mode", "edges", "--require", f"{plain}@forward") == [f"{plain}@edges", plain]
