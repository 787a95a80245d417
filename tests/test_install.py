"""The product as it is installed elsewhere: from a wheel, from git, and on the oldest libraries that it allows."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

ROOT = Path(__file__).resolve().parent.parent
PIP = (sys.executable, "-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


def run(*command, place=None, cwd=None, stdin=""):
    environment = {**os.environ, **({"PYTHONPATH": str(place)} if place else {})}
    options = {"capture_output": True, "encoding": "utf-8", "input": stdin, "check": False}
    return subprocess.run(list(map(str, command)), env=environment, cwd=cwd, **options)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel):
    subprocess.run([*PIP, "install", *OFFLINE, "--target", wheel.parent / "site", wheel], check=True)
    return wheel.parent / "site"


@pytest.fixture
def faulty(tmp_path):
    text = '<ir_version: 8, opset_import: ["": 17]> m (double[1, 1, 4] x) => (double[1, 1, 2] y) { y = Conv(x, w) }'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, 1, 3)), "w"))
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_the_oldest_base_install_says_what_to_add_and_examines_another_stack(installed, stack, faulty, tmp_path):
    def doctor(*arguments, stdin=""):
        return run(stack("floors"), "-m", "doctor", *arguments, place=installed, cwd=tmp_path, stdin=stdin)

    alone = doctor()
    assert (alone.returncode, "install torch onnxruntime" in alone.stdout) == (1, True), alone.stderr
    other = doctor("--python", stack("py38"), "--op", "add", "--report", "r.html")
    assert (other.returncode, "ONNX Runtime 1.14.1" in other.stdout) == (0, True), other.stderr
    assert "drawPlots" in (tmp_path / "r.html").read_text(encoding="utf-8")
    checked = doctor("check", faulty, "--python", stack("py38"), "--backend", "onnxruntime", "--json")
    assert json.loads(checked.stdout)["findings"][0]["nodes"] == ["Conv_0"]
    explained = doctor("explain", "-", stdin="RuntimeError: \"slow_conv2d_cpu\" not implemented for 'Half'")
    assert (explained.returncode, "from torch 2." in " ".join(explained.stdout.split())) == (0, True), explained.stderr
    refused = doctor("optimize", faulty, "-o", "out")
    assert (refused.returncode, "install onnxruntime" in refused.stdout) == (1, True), refused.stderr
    colours = "import os, runpy; os.environ['FORCE_COLOR'] = '1'; runpy.run_module('doctor', run_name='__main__')"
    assert "\x1b[" in run(stack("floors"), "-c", colours, "list", place=installed, cwd=tmp_path).stdout


def test_the_plugin_on_the_oldest_pytest(installed, stack, tmp_path):
    options = ("--doctor-matrix", "--doctor-python", stack("py38"), "--doctor-op", "add", "--doctor-dtype", "fp32")
    done = run(stack("floors"), "-m", "pytest", *options, "-n", 2, place=installed, cwd=tmp_path)
    assert (done.returncode, "1 passed" in done.stdout) == (0, True), done.stdout + done.stderr


def test_optimize_from_the_wheel_repairs_with_the_oldest_onnx_ir(installed, stack, faulty, tmp_path):
    done = run(stack("floors-repair"), "-m", "doctor", "optimize", faulty, "-o", "out", place=installed, cwd=tmp_path)
    assert (done.returncode, "repaired" in done.stdout) == (0, True), done.stderr
    np.savez(tmp_path / "in.npz", x=np.ones((1, 1, 4)))
    assert run(stack("floors-repair"), "out/run.py", "in.npz", "got.npz", cwd=tmp_path).returncode == 0
    assert np.load(tmp_path / "got.npz")["y"].tolist() == [[[3, 3]]]


def test_the_base_install_changes_no_package_of_the_2023_stack(wheel, stack):
    if not find_spec("uv"):
        pytest.skip("it needs uv")
    done = run(
        sys.executable, "-m", "uv", "pip", "install", "--system-certs", "--dry-run", "--python", stack("2023"), wheel
    )
    changes = [line.split()[0] for line in done.stderr.splitlines() if line.startswith((" + ", " - "))]
    assert set(changes) == {"+"}, done.stderr


def test_from_a_git_url(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no clone")
    subprocess.run([*PIP, "install", *OFFLINE, "--target", tmp_path / "site", f"git+{ROOT.as_uri()}"], check=True)
    where = run(sys.executable, "-c", "import doctor; print(doctor.__file__)", place=tmp_path / "site", cwd=tmp_path)
    assert where.stdout.startswith(str(tmp_path))
    script = next((tmp_path / "site" / "bin").glob("doctor*"))
    done = run(script, "--backend", "onnxruntime", "--report", "r.html", place=tmp_path / "site", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "r.html").exists()) == (0, True), done.stderr


def test_every_probe_imports_on_python_3_8(stack):
    """That stack has no torch, so the libraries are stood in for: only our own lines are on trial."""
    code = """
import importlib, importlib.machinery, pathlib, sys, unittest.mock
class Libraries:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("torch", "openvino", "nncf", "coremltools", "onnx"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
    def create_module(self, spec):
        return unittest.mock.MagicMock(__version__="2.0.0", __path__=[])
    def exec_module(self, module):
        pass
sys.meta_path.insert(0, Libraries())
for file in pathlib.Path("probes").glob("*/**/*.py"):
    importlib.import_module(".".join(file.with_suffix("").parts).replace(".__init__", ""))
"""
    done = subprocess.run([stack("py38"), "-B", "-c", code], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
