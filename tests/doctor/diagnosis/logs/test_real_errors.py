"""Tracebacks that the installed libraries, and those of 2023, really give."""

import subprocess
import sys
from pathlib import Path

from matrix.catalog import Catalog
from matrix.op_names import op_for_kernel


def test_provoked_errors_get_their_kinds(explain, tmp_path):
    (folder := tmp_path / "logs").mkdir()
    subprocess.run([sys.executable, Path(__file__).parent / "provoke.py", folder], check=True, capture_output=True)
    found = {path.stem: [finding["id"] for finding in explain(path.read_bytes())] for path in folder.glob("*.log")}
    assert len(found) > 30
    assert {name: kinds for name, kinds in found.items() if kinds != [name.partition(".")[0]]} == {}


def test_an_old_torch_s_refusals_name_their_cells_and_fail_there_too(doctor, stack):
    ops, old = ["conv2d", "matmul", "layer_norm", "softmax", "gelu", "grid_sample"], ("--python", stack("2023"))
    cells = doctor("matrix", "--backend", "torch", "--dtype", "float16", "--op", ",".join(ops), *old, "--json").cells
    log = "\n".join(cell["message"] for cell in cells.values())
    result = doctor("explain", "-", *old, "--json", stdin=log)
    (finding,) = result.json["findings"]
    assert sorted(finding["evidence"]) == sorted(f"torch/cpu/float16/{op}" for op in ops)
    assert finding["ran"].count("fails here too (unsupported). Fallback: run it in float32 (checked).") == len(ops)


def test_names_of_ops():
    names = ("aten::_fft_r2c", "aten.roll.default", "linalg.inv", "com.microsoft.NhwcConv", "Det-17", "aten::made_up")
    assert [op_for_kernel(name, Catalog()) for name in names] == ["rfft", "roll", "inv", "nhwc_conv", "det", None]
