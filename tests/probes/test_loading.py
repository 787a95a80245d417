"""Shortcuts at import, and clearing up after a cell, leave the libraries whole."""

import os
import subprocess
import sys
from pathlib import Path


def test_core_ml_keeps_nothing_of_a_cell_and_still_has_its_torch_tools(tmp_path):
    code = """
import gc, os, sys, tempfile
from probes import worker
from probes.backends import loading
loading.load("coreml")
assert "coremltools.optimize.torch" not in sys.modules

def symbols_after_a_cell():
    reply = worker.answer("probes.cell:job", {"cell": ["coreml", "cpu", "int8", "linear"]})
    assert reply.get("status") in (None, "unverified"), reply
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
    root = Path(__file__).resolve().parents[2]
    modules = "probes.sweep.jobs, probes.models.trial, probes.models.data, probes.backends.onnxruntime.models"
    subprocess.run([stack("py38"), "-B", "-c", f"import {modules}"], cwd=root, check=True)
