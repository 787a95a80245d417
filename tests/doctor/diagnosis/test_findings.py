"""Each finding, from a real fault in a real environment. Only the GPU is a stand-in."""

import copy

import pytest

from doctor.diagnosis import diagnose
from matrix.catalog import Catalog
from matrix.environment import Environment
from probes.api.outcome import Cell, Outcome, Status

ORT = ("--backend", "onnxruntime", "--device", "cpu", "--json")


def test_cpu_build_of_torch_beside_a_gpu(doctor, overview, nvidia_smi):
    if overview.json["environment"]["backends"]["torch"]["build"]["cuda"]:
        pytest.skip("this torch is a CUDA build")
    result = doctor("--backend", "torch", "--json", env=nvidia_smi("NVIDIA GeForce RTX 4090, 572.16"))
    finding = result.findings["torch-cpu-build"]
    assert "RTX 4090" in finding["cause"]
    assert "float32 on the CPU (checked)" in finding["cause"]
    assert "https://download.pytorch.org/whl/cu126" in finding["fix"]
    assert (finding["severity"], result.code) == ("warning", 0)


def test_nvidia_smi_that_shows_no_gpu(doctor, nvidia_smi):
    assert doctor(*ORT, "--op", "add", env=nvidia_smi("No devices were found")).json["environment"]["gpus"] == []


def test_gpu_without_the_cuda_libraries(doctor, stack, nvidia_smi):
    result = doctor("--python", stack("ortgpu"), "--op", "add", "--json", env=nvidia_smi("NVIDIA L4, 580.1"))
    if result.cells["onnxruntime/cuda/float32/add"]["status"] != "unavailable":
        pytest.skip("CUDA works here")
    assert "onnxruntime-gpu[cuda,cudnn]" in result.findings["device-does-not-load"]["fix"]


def test_an_older_driver_gets_the_onnx_runtime_for_cuda_12(doctor, stack, nvidia_smi):
    result = doctor("--python", stack("ortgpu"), "--op", "add", "--json", env=nvidia_smi("NVIDIA L4, 550.5"))
    if result.cells["onnxruntime/cuda/float32/add"]["status"] != "unavailable":
        pytest.skip("CUDA works here")
    assert "onnxruntime-gpu[cuda,cudnn]<1.27" in result.findings["device-does-not-load"]["fix"]


def test_cuda_that_does_not_start_gives_its_own_reason_and_is_asked_again(doctor, in_workers, nvidia_smi, tmp_path):
    environment = in_workers("""
        import torch, warnings
        torch.version.cuda = "12.6"
        torch.cuda.is_available = lambda: bool(warnings.warn("CUDA initialization: " + os.environ["SAYS"]))
    """)
    environment.update(nvidia_smi("NVIDIA H100, 580.1"), DOCTOR_CACHE_DIR=tmp_path)
    command = "matrix", "--backend", "torch", "--op", "add", "--dtype", "float32", "--json"
    for says, fix in (("Error 802: system not yet initialized", "fabricmanager"), ("The driver is too old", "whl/cu")):
        findings = doctor(*command, env={**environment, "SAYS": says}).findings
        assert says in findings["torch-cuda-unavailable"]["cause"]
        assert fix in findings["torch-cuda-unavailable"]["fix"]
        assert "device-does-not-load" not in findings


def test_coremltools_without_its_native_parts_is_one_finding(doctor, in_workers):
    environment = in_workers("sys.modules['coremltools.libmilstoragepython'] = None")
    result = doctor("matrix", "--backend", "coreml", "--op", "conv2d", "--json", env=environment)
    assert list(result.findings) == ["backend-incomplete"]
    assert {cell["status"] for cell in result.cells.values()} == {"unavailable"}


def test_both_onnxruntime_wheels(doctor, tmp_path):
    (tmp_path / "onnxruntime_gpu-1.20.0.dist-info").mkdir()
    finding = doctor(*ORT, "--op", "add", env={"PYTHONPATH": tmp_path}).findings["clashing-wheels"]
    assert "onnxruntime and onnxruntime-gpu" in finding["title"]
    assert "onnxruntime onnxruntime-gpu" in finding["command"].splitlines()[0]


@pytest.mark.parametrize(
    ("source", "cause", "fix"),
    [
        ("import no_such_package", "No module named 'no_such_package'", "install no_such_package"),
        ("raise ImportError('numpy.core.multiarray failed to import')", "multiarray", "numpy<2"),
        ("import sys; sys.exit('no licence')", "no licence", "--force-reinstall openvino"),
        ("import os; os.abort()", "the process died", "--force-reinstall openvino"),
    ],
)
def test_a_broken_import_costs_that_backend_only(doctor, tmp_path, source, cause, fix):
    (tmp_path / "openvino.py").write_text(source)
    result = doctor("--backend", "o*", "--device", "cpu", "--op", "add", "--json", env={"PYTHONPATH": tmp_path})
    assert result.cells["openvino/cpu/float32/add"]["status"] == "unavailable"
    assert (result.code, result.json["chosen"]["backend"]) == (0, "onnxruntime")
    finding = result.findings["backend-import-failed"]
    assert cause in finding["cause"]
    assert fix in finding["fix"]


def test_many_cells_fold_into_one_finding(doctor):
    findings = doctor(*ORT).json["findings"]
    for name in ("dtype-emulated", "op-unsupported"):
        (finding,) = (finding for finding in findings if finding["id"] == name)
        assert len(finding["evidence"]) > 5
        assert "float32" in finding["fix"]


def test_one_imprecise_op_does_not_condemn_a_dtype(doctor, in_workers):
    env = in_workers("""
        import onnxruntime
        real = onnxruntime.InferenceSession.run
        def run(self, *arguments):
            return [out.astype("float32") if b"Sqrt" in self._model_bytes else out for out in real(self, *arguments)]
        onnxruntime.InferenceSession.run = run
    """)
    result = doctor("matrix", *ORT, "--op", "matmul,sqrt", "--dtype", "float64,float16", env=env)
    assert result.cells["onnxruntime/cpu/float64/sqrt"]["runs_as"] == "float32"
    assert "float64" not in result.findings["dtype-emulated"]["title"]


def test_a_default_precision_is_told_only_for_a_device_that_was_asked_about(overview):
    fields = copy.deepcopy(overview.json["environment"])
    fields["backends"]["openvino"]["devices"] = [{"name": "cpu", "default_dtype": "bfloat16"}]
    environment = Environment.from_json(fields)

    def ids(cell, status):
        return [finding.id for finding in diagnose(environment, [Outcome(cell, status)], Catalog())]

    assert "default-precision" in ids(Cell("openvino", "cpu", "float32", "add"), Status.OK)
    assert "default-precision" not in ids(Cell("torch", "cuda", "float32", "add"), Status.UNAVAILABLE)
