"""``doctor`` on each real stack."""

import shutil
import sys

import pytest

from probes.backends import BACKENDS


def test_current_stack_runs_all_five_backends_and_chooses_a_path(overview):
    assert overview.code == 0
    assert overview.json["schema"] == 1
    assert {cell["backend"] for cell in overview.cells.values() if cell["status"] != "unavailable"} == set(BACKENDS)
    assert len({cell["op"] for cell in overview.cells.values()}) >= 30
    assert overview.json["chosen"]["status"] == "ok"
    assert overview.json["chosen"]["milliseconds"] > 0


def test_every_path_that_lost_says_why(overview):
    losers = [path for path in overview.json["paths"] if path["id"] != overview.json["chosen"]["id"]]
    assert len(losers) > 5
    assert all(path["reason"] for path in losers)


def test_current_stack_verdicts(overview):
    cells = overview.cells
    assert cells["torch/cpu/float16/conv2d"]["status"] == cells["torch/cpu/float16/layer_norm"]["status"] == "ok"
    nhwc = cells["onnxruntime/cpu/float32/nhwc_conv"]
    assert (nhwc["status"], nhwc["fallback"]["verified"]) == ("unsupported", True)
    assert "NhwcConv" in nhwc["message"]
    matmul = cells["onnxruntime/cpu/float16/matmul"]
    assert (matmul["status"], matmul["runs_as"]) == ("emulated", "float32")
    assert cells["coreml/cpu/float32/conv2d"]["status"] == ("ok" if sys.platform == "darwin" else "unverified")


def test_lost_quantizers_are_caught(overview):
    cell = overview.cells["nncf/cpu/float16/autocast_statistics"]
    assert (cell["status"], cell["fallback"]["verified"]) == ("wrong", True)
    assert "of 4 quantizers" in cell["message"]
    assert "del model.forward" in overview.findings["autocast-statistics"]["fix"]


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="a GPU beside a CPU build is a true alarm")
def test_a_healthy_machine_raises_no_alarm(overview):
    assert {finding["severity"] for finding in overview.json["findings"]} == {"info"}
    assert not [cell for cell in overview.cells.values() if cell["status"] in ("error", "crashed", "timeout")]


def test_the_verdict_comes_first_on_one_plain_screen(doctor, overview):
    lines = doctor(env={"COLUMNS": 100}).out.splitlines()
    assert lines[0].endswith(overview.json["verdict"])
    assert len(lines) <= 24
    assert "\x1b" not in "".join(lines)
    assert "cached" in lines[-1]


def test_2023_stack_shows_the_founding_failures(doctor, stack, tmp_path):
    result = doctor("--python", stack("2023"), "--json", cwd=tmp_path)
    assert result.code == 0
    for name, message in {
        "torch/cpu/float16/conv2d": "\"slow_conv2d_cpu\" not implemented for 'Half'",
        "torch/cpu/float16/layer_norm": "\"LayerNormKernelImpl\" not implemented for 'Half'",
        "torch/cpu/float16/onnx_export": "\"LayerNormKernelImpl\" not implemented for 'Half'",
        "nncf/cpu/float16/autocast_statistics": "StatisticsNotCollectedError",
    }.items():
        cell = result.cells[name]
        assert (cell["status"], cell["fallback"]["verified"]) == ("unsupported", True)
        assert message in cell["message"]
    crashed = [name for name, cell in result.cells.items() if cell["status"] == "crashed" and "/float16/" in name]
    assert crashed == ["onnxruntime/cpu/float16/relu"]
    assert "SIGSEGV" in result.cells[crashed[0]]["message"]
    assert "error" not in {cell["status"] for cell in result.cells.values()}
    assert not list(tmp_path.iterdir()), "NNCF 2 dumps graphs into its working folder"


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine may have a GPU")
def test_gpu_build_without_a_gpu(doctor, stack):
    result = doctor("--python", stack("ortgpu"), "--json")
    assert {cell["status"] for cell in result.cells.values() if cell["device"] != "cpu"} == {"unavailable"}
    assert {"cuda", "tensorrt"} <= {cell["device"] for cell in result.cells.values()}
    finding = result.findings["device-does-not-load"]
    assert finding["severity"] == "warning"
    assert "cuda lacks lib" in finding["cause"]
    assert (result.code, result.json["chosen"]["device"]) == (0, "cpu")
    assert doctor("--python", stack("ortgpu"), "--device", "cuda").code == 1


def test_python_38_with_only_onnxruntime(doctor, stack):
    result = doctor("--python", stack("py38"), "--json")
    assert result.json["environment"]["python"].startswith("3.8.")
    assert "onnx" not in result.json["environment"]["packages"]
    assert result.cells["onnxruntime/cpu/float32/conv2d"]["status"] == "ok"
    assert {cell["status"] for cell in result.cells.values() if cell["backend"] != "onnxruntime"} == {"unavailable"}
    assert "install torch openvino nncf coremltools" in result.findings["backend-missing"]["fix"]
    assert (result.code, result.json["chosen"]["backend"]) == (0, "onnxruntime")
    assert doctor("--python", stack("py38"), "--backend", "torch").code == 1


def test_core_ml_that_was_asked_for_and_converts_is_a_success(doctor):
    result = doctor("--backend", "coreml", "--json")
    assert (result.code, result.json["chosen"]["backend"]) == (0, "coreml")


def test_no_path_exits_1(doctor):
    result = doctor("--backend", "onnxruntime", "--device", "cpu", "--op", "nhwc_conv", "--json")
    assert (result.code, result.json["chosen"]) == (1, None)
