"""The command itself on Windows, Arm and an older x86 CPU. ``platforms.py`` builds them.

The tests that need more than ONNX Runtime are slow there, and run only on a platform that was built whole.
"""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from onnx import TensorProto, helper, numpy_helper

# Wine shows the host's CPU, as "AMD64 Family ..." or "Intel64 Family ...".
SHOWS = {"windows": ("Windows", "64 Family"), "arm": ("aarch64", "0xd0c"), "haswell": ("x86_64", "model 60")}
ONNX_RUNTIME = ("--backend", "onnxruntime", "--device", "cpu")
whole = pytest.mark.skipif(
    os.environ.get("DOCTOR_TEST_PLATFORMS") != "whole", reason="DOCTOR_TEST_PLATFORMS=whole runs it"
)


class Platform:
    def __init__(self, name, python, folder):
        self.name, self.python, self.folder = name, python, folder

    def start(self, *arguments):
        """Wine takes only pipes for its streams. A background job would ignore Ctrl-C."""
        return subprocess.Popen(
            [self.python, "-m", "doctor", *arguments],
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def report(self, command, *arguments):
        printed, errors = self.start(command, "--json", *arguments).communicate(timeout=1800)
        assert printed.strip(), errors.decode(errors="replace")
        return json.loads(printed)


@pytest.fixture(params=SHOWS)
def platform(request, stack, tmp_path):
    weight = numpy_helper.from_array(np.linspace(-1, 1, 81, dtype="float32").reshape(3, 3, 3, 3), "w")
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, size)
        for name, size in (("x", [1, 3, 3, 3]), ("y", None))
    )
    for name, op, domain in (("plain", "Conv", ""), ("fused", "NhwcConv", "com.microsoft")):
        graph = helper.make_graph(
            [helper.make_node(op, ["x", "w"], ["y"], "é", domain=domain)], name, [x], [y], [weight]
        )
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / f"{name}.onnx")
    return Platform(request.param, stack(request.param), tmp_path)


def test_cells_run_on_the_machine_that_the_report_shows(platform):
    report = platform.report("matrix", *ONNX_RUNTIME, "--op", "conv2d", "--dtype", "float32,float16")
    system, cpu = SHOWS[platform.name]
    assert (system in report["environment"]["system"], cpu in report["environment"]["cpu"]) == (True, True)
    assert [cell["status"] for cell in report["cells"]] == ["ok", "ok" if platform.name == "arm" else "emulated"]


@whole
def test_the_core_matrix(platform):
    report = platform.report("--timeout=600")
    assert report["chosen"]["status"] == "ok"
    assert not {"error", "timeout"} & {cell["status"] for cell in report["cells"]}
    assert {"torch", "onnxruntime", "openvino"} <= {
        cell["backend"] for cell in report["cells"] if cell["status"] == "ok"
    }


@whole
def test_check_names_a_node_and_repair_mends_it(platform):
    (finding,) = platform.report("check", "fused.onnx", *ONNX_RUNTIME, "--dtype", "float32")["findings"]
    assert (finding["id"], finding["nodes"]) == ("other-provider-op", ["é"])
    assert platform.report("repair", "fused.onnx", "-o", "mended.onnx")["snr_db"] > 100


@whole
@pytest.mark.parametrize("model", ["plain.onnx", "net.py:build"])
def test_optimize_writes_a_folder_that_holds(platform, model):
    (platform.folder / "net.py").write_text(
        "import torch\ndef build(): return torch.nn.Linear(4, 4), torch.randn(2, 4)"
    )
    for _ in range(2):  # the second replaces the first
        assert platform.report("optimize", model, "-o", "out", "--dtype", "float32")["ok"]
    assert platform.report("check", "out")["ok"]


@whole
def test_run_finds_the_line(platform):
    (platform.folder / "train.py").write_text("import torch\ntorch.ones(2, requires_grad=True).numpy()\n")
    (finding,) = platform.report("run", "--seconds", "900", "train.py")["findings"]
    assert (finding["id"], finding["where"]) == ("not-for-numpy", [{"file": "train.py", "line": 2}])


def workers(folder):
    found = (one for one in psutil.process_iter(["cmdline", "cwd"]) if "worker" in (one.info["cmdline"] or ()))
    return [one for one in found if one.info["cwd"] and Path(one.info["cwd"]) == folder]


@whole
def test_ctrl_c_ends_the_command_and_its_workers(platform):
    process = platform.start("matrix", "--backend", "openvino", "--no-cache")
    while not workers(platform.folder):
        assert process.poll() is None
        time.sleep(0.5)
    time.sleep(3)
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, b"Traceback" in errors) == (130, False)
    assert not psutil.wait_procs(workers(platform.folder), timeout=10)[1]
