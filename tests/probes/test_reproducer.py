"""A reproducer shows what its cell showed, without optdoctor."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from probes.api.outcome import Cell
from probes.backends import BACKENDS
from probes.reproducer import script

QUIET = {name: value for spec in BACKENDS.values() for name, value in spec.environment.items()}


def run(python, path, folder, stdin=None):
    env = {**os.environ, **QUIET, "TMPDIR": str(folder)}
    return subprocess.run([python, "-I", path], input=stdin, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "cell", "code", "said"),
    [
        (None, "ort/cpu/fp16/matmul", 0, "emulated: ran as float32"),
        (None, "onnxruntime/cpu/float32/nhwc_conv", 1, "Could not find an implementation for NhwcConv"),
        ("2023", "torch/cpu/float16/conv2d", 1, "\"slow_conv2d_cpu\" not implemented for 'Half'"),
        ("2023", "nncf/cpu/float16/autocast_statistics", 1, "StatisticsNotCollectedError"),
        ("py38", "onnxruntime/cpu/float16/relu", -11, ""),
        ("py38", "onnxruntime/cpu/bfloat16/relu", -11, ""),
        ("ortgpu", "onnxruntime/cann/float32/add", 1, "unavailable"),
    ],
)
def test_a_printed_script_runs_alone(doctor, stack, tmp_path, name, cell, code, said):
    source = doctor("reproduce", cell).out
    assert len(source.splitlines()) < 70
    assert not re.search(r"(import|from) (doctor|matrix|probes)", source)
    (tmp_path / "script.py").write_text(source)
    done = run(stack(name) if name else sys.executable, "script.py", tmp_path)
    assert done.returncode == code
    assert said in done.stdout + done.stderr


def test_every_core_cell_agrees_with_its_script(overview, tmp_path):
    cells = {name: cell for name, cell in overview.cells.items() if cell["device"] == "cpu"}
    scripts = json.dumps({name: script(Cell(*name.split("/"))) for name in cells})
    done = run(sys.executable, Path(__file__).with_name("run_scripts.py"), tmp_path, scripts)
    shown = {name: status for name, (status, _) in json.loads(done.stdout.splitlines()[-1]).items()}
    assert shown == {name: cell["status"] for name, cell in cells.items()}
