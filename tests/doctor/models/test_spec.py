"""Models as people send them."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from doctor.cli import main

TORCH = ("--backend", "torch", "--dtype", "float32")
ORT = ("--backend", "onnxruntime", "--dtype", "float32")


class Signed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)

    def forward(self, features):
        return self.linear(features) if features.sum() > 0 else -self.linear(features)


def test_a_scripted_file_learns_its_inputs_from_the_users(run, refused, npz, tmp_path, normal):
    import doctor

    torch.jit.save(torch.jit.script(module := Signed()), path := tmp_path / "model.pt")
    assert "--trust" in refused("check", path)
    assert "--shape features=" in refused("check", path, "--trust", *TORCH)
    assert run("check", path, "--trust", "--shape", "features=2x4", *TORCH).code == 0
    assert (
        run("optimize", path, "--trust", "--inputs", npz(features=normal(2, 4)), "-o", tmp_path / "out", *ORT).code == 0
    )
    for x in (torch.ones(5, 4), -torch.ones(5, 4)):
        assert np.allclose(doctor.load(tmp_path / "out")(features=x.numpy())["output"], module(x).detach(), atol=1e-5)


def test_a_traced_file_has_its_example(run, tmp_path):
    torch.jit.save(torch.jit.trace(torch.nn.Linear(4, 3), torch.ones(2, 4)), tmp_path / "traced.pth")
    assert run("check", tmp_path / "traced.pth", "--trust", *ORT).code == 0


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.pt", lambda module, path: torch.save(module.state_dict(), path)),
        ("a.onnx", lambda module, path: torch.save({"epoch": 3, "model_state_dict": module.state_dict()}, path)),
        ("a.bin", lambda module, path: torch.save(module.state_dict(), path, _use_new_zipfile_serialization=False)),
        ("a.pth", torch.save),
        ("a.safetensors", lambda module, path: save_file(module.state_dict(), path)),
    ],
)
def test_weights_get_lines_that_load_them(capsys, tmp_path, name, save):
    save(module := torch.nn.Linear(4, 3), tmp_path / name)
    assert main(["check", str(tmp_path / name)]) == 2
    message = capsys.readouterr().err
    assert "damaged" not in message
    exec(re.sub("(?m)^    ", "", message.partition("\n\n")[2]), names := {"YourModel": lambda: torch.nn.Linear(4, 3)})
    assert torch.equal(names["build"]()[0].weight, module.weight)


SCRIPT = """
import argparse, torch
from {layers} import Net
import queue_of_mine, colorsys
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=4)
options = parser.parse_args()
assert colorsys.IS_MINE

class Rows(torch.utils.data.Dataset):
    def __len__(self): return 6
    def __getitem__(self, index): return torch.full((options.width,), float(index))

def loader():
    return torch.utils.data.DataLoader(Rows(), batch_size=2, num_workers=1, multiprocessing_context="spawn")

def build():
    return Net(options.width, 2), next(iter(loader()))

if __name__ == "__main__":
    raise SystemExit("it began to train")
"""


@pytest.mark.parametrize(("layers", "is_package"), [("layers", False), (".layers", True), (".layers", False)])
def test_a_file_loads_as_python_would_run_it(run, tmp_path, layers, is_package):
    (folder := tmp_path / "project").mkdir()
    sources = {"train": SCRIPT.format(layers=layers), "layers": "from torch.nn import Linear as Net"}
    sources.update(queue_of_mine="", colorsys="IS_MINE = True", **({"__init__": ""} if is_package else {}))
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    said = run("check", f"{folder}/train.py:build", "--inputs", f"{folder}/train.py:loader", *TORCH)
    assert said.code == 0
    assert "3 calls" in said["notes"][0]


def test_a_custom_op_library_travels_with_the_result(model, run, refused, npz, tmp_path):
    path = model("m (float[N] x) => (float[N] y, float[N] z) { y, z = ai.onnx.contrib.NegPos(x) }")
    # Imported here, it would switch protobuf to pure Python for every process that a later test starts.
    asking = [sys.executable, "-c", "import onnxruntime_extensions as them; print(them.get_library_path())"]
    library, out = ("--custom-ops", subprocess.check_output(asking, text=True).splitlines()[-1]), tmp_path / "out"
    assert "--custom-ops" in run("check", path, *ORT).finding("custom-op")["fix"]
    assert "cannot use --custom-ops" in refused("check", path, "--custom-ops", path)
    assert run("optimize", path, *library, "-o", out, "--backend", "onnxruntime").code == 0
    assert str(tmp_path.anchor) not in re.search(r'"custom_ops": \[[^]]*', (out / "manifest.json").read_text())[0]
    moved = out.rename(tmp_path / "moved")
    subprocess.run(
        [sys.executable, moved / "run.py", npz(x=np.array([-1, 2], "float32")), tmp_path / "y.npz"], check=True
    )
    assert np.load(tmp_path / "y.npz")["y"].tolist() == [-1, 0]
    assert "--trust" in refused("check", moved)
    assert run("check", moved, "--trust").code == 0
