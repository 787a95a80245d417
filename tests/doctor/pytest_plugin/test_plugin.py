"""The marker and ``--doctor-matrix``, in a project that only has optdoctor installed."""

import json
import subprocess
import sys

import pytest

MATRIX = ("--doctor-matrix", "--doctor-backend=onnxruntime", "--doctor-device=cpu", "--doctor-report=report.json")
TESTS = """
import pytest
needs = pytest.mark.requires_ops

@needs("conv2d", "matmul", dtype="half", backend="onnxruntime", device="cpu")
def test_works(): pass

@needs("conv2d", "nhwc_conv", backend="onnxruntime")
def test_unsupported(): assert False

@needs("matmul", dtype="float16", backend="onnxruntime", native=True)
def test_emulated(): assert False

@needs("matmul", backend="onnxruntime", device="cann")
class TestAbsentDevice:
    def test_it(self): assert False

@needs("conv2", backend="onnxruntime")
def test_misspelt(): pass
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "test_theirs.py").write_text(TESTS)

    def run_pytest(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", "-rs", "--strict-markers", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=120)

    return run_pytest


@pytest.mark.parametrize("workers", ["0", "2"])
def test_marker(run, workers):
    out = run("-n", workers).stdout
    assert "1 passed, 3 skipped, 1 error" in out
    assert "test_theirs.py:8: onnxruntime/cpu/float32/nhwc_conv is unsupported" in out
    assert "Fallback: use standard ONNX ops" in out
    assert "matmul is emulated" in out
    assert "Did you mean 'conv2d'?" in out


def test_marker_on_another_interpreter(run, stack):
    out = run("--doctor-python", stack("py38"), "-k", "test_works", "--doctor-native").stdout
    assert "1 skipped" in out


@pytest.mark.parametrize("workers", ["0", "2"])
def test_cells_as_tests(run, tmp_path, workers):
    done = run(*MATRIX, "--doctor-op=add,nhwc_conv", "--doctor-dtype=float32,float16", "-n", workers)
    assert done.returncode == 0
    assert "2 passed, 2 xfailed" in done.stdout
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["cells"]) == 4
    assert "onnxruntime" in report["environment"]["packages"]


def test_what_fails_the_run(run):
    assert run(*MATRIX, "--doctor-op=nhwc_conv", "--doctor-require=*/float32/*").returncode == 1
    assert run(*MATRIX, "--doctor-op=add", "--doctor-device=cann").returncode == 1
    misspelt = run(*MATRIX, "--doctor-op=conv2")
    assert misspelt.returncode == pytest.ExitCode.USAGE_ERROR
    assert "Did you mean 'conv2d'?" in misspelt.stderr


@pytest.mark.parametrize(("name", "how"), [("2023", "env:DOCTOR_PYTHON"), ("py38", "python")])
def test_a_column_for_each_stack(run, stack, tmp_path, name, how):
    gateways = ("--dist=each", "--tx=popen//id=new", f"--tx=popen//id=old//{how}={stack(name)}")
    done = run(*MATRIX, "--doctor-op=relu", "--doctor-dtype=float32,float16", *gateways)
    assert done.returncode == 0
    assert "onnxruntime/cpu new  onnxruntime/cpu old" in done.stdout
    report = json.loads((tmp_path / "report.json").read_text())
    statuses = {(cell["stack"], cell["dtype"]): cell["status"] for cell in report["cells"]}
    assert statuses["new", "float32"] == statuses["old", "float32"] == "ok"
    assert statuses["old", "float16"] == "crashed" != statuses["new", "float16"]
    versions = {key: found["packages"]["onnxruntime"] for key, found in report["stacks"].items()}
    assert versions["old"] == "1.14.1" != versions["new"]


def test_a_gateway_that_dies_fails_the_run_and_is_not_restarted(run, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import os\n"
        "if 'DIE' in os.environ and not os.path.exists('died'):\n"
        "    open('died', 'w').close()\n"
        "    os._exit(1)\n"
    )
    done = run(*MATRIX, "--doctor-op=add", "--dist=each", "--tx=popen", "--tx=popen//env:DIE=1")
    assert done.returncode == 1
    assert "node down" in done.stdout
    assert "replacing" not in done.stdout


def test_a_gateway_that_is_not_a_python(run):
    done = run(*MATRIX, "--dist=each", "--tx=popen//python=no-such-python")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "cannot examine 'no-such-python'" in done.stderr
