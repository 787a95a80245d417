"""Shortcuts at import, and clearing up after a cell, leave the libraries whole."""

import os
import subprocess
import sys
from pathlib import Path


def test_core_ml_keeps_nothing_of_a_cell_and_still_has_its_torch_tools(tmp_path):
    code = """
import gc, os, sys, tempfile
from probes.api.jobs import answer
from probes.api.outcome import Cell
from probes.runtime import cells, loading
loading.load("coreml")
assert "coremltools.optimize.torch" not in sys.modules

def symbols_after_a_cell():
    reply = answer(lambda: cells.run_cell(Cell("coreml", "cpu", "int8", "linear")))
    assert not reply.error or reply.error.status == "unverified", reply
    gc.collect()
    return sum(type(item).__name__ == "Symbol" for item in gc.get_objects())

counts = [symbols_after_a_cell() for _ in range(5)]
assert counts[2] == counts[4], counts
assert not [name for name in os.listdir(tempfile.gettempdir()) if name.endswith(".mlpackage")]
assert sys.modules["coremltools"].optimize.torch.pruning.MagnitudePruner
"""
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def test_the_model_probes_import_on_python_3_8_with_only_onnxruntime(stack):
    root = Path(__file__).resolve().parents[3]
    modules = ", ".join(f"probes.runtime.{name}" for name in ("sweep.jobs", "trial", "preprocessing"))
    modules += ", probes.backends.onnxruntime.library"
    subprocess.run([stack("py38"), "-B", "-c", f"import {modules}"], cwd=root, check=True)
