"""How steady ``doctor check`` is on models that did not change, with the other core idle and busy."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
from huggingface_hub import hf_hub_download
from timing import DOCTOR, table

RUNS = 20
TINY = '<ir_version: 8, opset_import: ["": 17]> g (float[n, 4] x) => (float[n, 4] y) { y = Tanh(x) }'
NET = """import torch
def build():
    layers = torch.nn.Conv2d(3, 32, 3), torch.nn.ReLU(), torch.nn.Conv2d(32, 32, 3)
    return torch.nn.Sequential(*layers), torch.randn(1, 3, 64, 64)
"""
CONFIG = """[tool.optdoctor.models]
tiny = { model = "tiny.onnx", inputs = "x.npz", require = ["onnxruntime/cpu/float32", "openvino/cpu/float32"] }
minilm = { model = "minilm.onnx", require = ["onnxruntime/cpu/float32"] }
convolutions = { model = "net.py:build", require = ["torch/cpu/float32"] }
"""
BUSY = "import numpy as np\na = np.ones(20_000_000)\nwhile True: a *= 1"


def checked(folder, is_busy):
    other = subprocess.Popen([sys.executable, "-c", BUSY if is_busy else "pass"])
    try:
        return json.loads(subprocess.run([*DOCTOR, "check", "--json"], cwd=folder, capture_output=True).stdout)
    finally:
        other.kill()


with tempfile.TemporaryDirectory() as scratch:
    project = Path(scratch)
    onnx.save(onnx.parser.parse_model(TINY), project / "tiny.onnx")
    np.savez(project / "x.npz", x=np.random.default_rng(0).standard_normal((8, 4), np.float32))
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), project / "minilm.onnx")
    (project / "net.py").write_text(NET)
    (project / "pyproject.toml").write_text(CONFIG)
    subprocess.run([*DOCTOR, "check", "--record"], cwd=project, check=True, stdout=sys.stderr)
    reports = {is_busy: [checked(project, is_busy) for _ in range(RUNS // 2)] for is_busy in (False, True)}
    stored = sum(file.stat().st_size for file in project.glob("baselines/*/*"))

rows = []
for name in (path["id"] for path in reports[False][0]["paths"] if path["required"]):
    slowdowns = [
        [path["slowdown"] for one in own for path in one["paths"] if path["id"] == name] for own in reports.values()
    ]
    rows.append([name, *(f"{min(own):.2f} to {max(own):.2f}" for own in slowdowns)])
table(("Path", "Slowdown, idle", "Beside a busy core"), *rows)
passed = sum(one["ok"] for own in reports.values() for one in own)
print(f"{passed} of {RUNS} runs pass. The baselines take {stored:,} bytes.")
