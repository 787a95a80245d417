"""What only an accelerator or Windows would show, on the real libraries with a stand-in for the hardware."""

import os
import warnings
from types import SimpleNamespace

import pytest
import torch

import doctor as library
from doctor.evaluation.output import _as_stored
from doctor.privacy import scrubber
from probes.api.backend import Device
from probes.api.models import ExportedProgram
from probes.api.outcome import works
from probes.backends import BACKENDS
from probes.backends.onnxruntime import CUDA, TENSORRT, provider_chain
from probes.backends.onnxruntime import ops as onnxruntime_ops
from probes.backends.onnxruntime.library import placement_of
from probes.backends.onnxruntime.ops import execution_of
from probes.backends.onnxruntime.runner import _engine_cache
from probes.backends.onnxruntime.sessions import Kernel
from probes.backends.openvino import runtime
from probes.backends.torch import loaders
from probes.backends.torch.adapter import adapter_of
from probes.backends.torch.ops import has_tfloat32, sent_to_cpu
from probes.runtime.in_process import quietly
from probes.workload import measure

LISTS_CUDA = """
    import onnxruntime
    onnxruntime.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    real = onnxruntime.InferenceSession.__init__
    def start(self, model, options=None, providers=(), **more):
        if "CUDAExecutionProvider" in providers:
            {}
        real(self, model, options, providers=providers, **more)
    onnxruntime.InferenceSession.__init__ = start
"""
ADD = ("matrix", "--backend", "onnxruntime", "--op", "add", "--dtype", "fp32", "--json")


def test_a_device_that_crashes_leaves_the_cpu(doctor, in_workers):
    cells = doctor(*ADD, "--no-cache", env=in_workers(LISTS_CUDA.format("os.abort()"))).cells
    assert [cell["status"] for cell in cells.values()] == ["ok", "unavailable"]


def test_a_device_that_is_full_for_now_is_tried_again(doctor, in_workers, tmp_path):
    environment = in_workers(LISTS_CUDA.format("raise RuntimeError(os.environ['SAYS'])"))
    for says in ("out of memory", "another reason"):
        cells = doctor(*ADD, env={**environment, "SAYS": says, "DOCTOR_CACHE_DIR": tmp_path}).cells
        assert says in cells["onnxruntime/cuda/float32/add"]["message"]


def test_tensorrt_that_leaves_all_to_cuda_does_not_work():
    kernels = [Kernel("conv", "Conv", CUDA, frozenset({"float"}))]
    assert execution_of(kernels, "float32", "tensorrt").on_cuda
    assert not works("emulated", placement_of(kernels, "tensorrt", "float32").runs_as)
    assert placement_of(kernels, "cuda", "float32").runs_as is None


def test_a_warning_of_a_fallback_names_its_op():
    with sent_to_cpu("mps") as ops:
        warnings.warn(
            "The operator 'aten::frac.out' is not supported and will fall back to run on the CPU.", stacklevel=1
        )
        warnings.warn("aten::add is deprecated", stacklevel=1)
    torch.set_warn_always(False)
    assert ops == ["aten::frac"]


def test_an_exported_program_moves_with_the_devices_in_its_graph(tmp_path):
    class Counts(torch.nn.Module):
        def forward(self, x):
            return x + torch.arange(4, device=x.device)

    torch.export.save(torch.export.export(Counts(), (torch.ones(4),)), tmp_path / "m.pt2")
    module = loaders.load(ExportedProgram(str(tmp_path / "m.pt2")), "meta").moved("meta", "float32")
    assert module(torch.ones(4, device="meta")).is_meta


def test_no_memory_is_no_missing_kernel():
    class Greedy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                if function is torch.tanh and args[0].dtype == torch.float16:
                    raise torch.OutOfMemoryError("CUDA out of memory")
                return function(*args, **(kwargs or {}))

    class Net(torch.nn.Module):
        def forward(self, x):
            return torch.tanh(x.as_subclass(Greedy))

    (finding,) = library.preflight(Net(), torch.ones(2).half()).findings
    assert (finding.id, "out of memory" in finding.cause) == ("run-failure", True)


def test_two_dicts_that_share_a_key_stay_apart():
    class Pair(torch.nn.Module):
        def forward(self, one, other):
            return one["x"] - other["x"]

    adapter = adapter_of(Pair(), ({"x": torch.tensor(5.0)}, {"x": torch.tensor(2.0)}))
    assert adapter.module(*adapter.example) == 3


@pytest.mark.parametrize("backend", ["torch", "onnxruntime", "openvino"])
@pytest.mark.parametrize("name", ["transformer", "convolutional"])
def test_the_workload_for_accelerators_is_right_too(backend, name):
    threads = torch.get_num_threads()
    with quietly():
        assert measure(backend, "cpu", "float32", name, rows=8) > 0  # it raises if the result is off
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "error", ["the launch timed out and was terminated", "uncorrectable ECC error", "CUBLAS_STATUS_EXECUTION_FAILED"]
)
def test_the_cell_after_a_lost_device_gets_a_new_process(doctor, in_workers, error):
    environment = in_workers(f"""
        import onnxruntime
        real, lost = onnxruntime.InferenceSession.__init__, []
        def start(self, model, *arguments, **options):
            lost.extend([1] if b"Softmax" in model else [])
            if lost:
                raise RuntimeError("CUDA error: {error}")
            real(self, model, *arguments, **options)
        onnxruntime.InferenceSession.__init__ = start
    """)
    flags = "--backend", "onnxruntime", "--op", "softmax,relu", "--dtype", "float32", "--jobs", 1, "--no-cache"
    cells = doctor("matrix", *flags, "--json", env=environment).cells
    assert {cell["op"]: cell["status"] for cell in cells.values()} == {"softmax": "unsupported", "relu": "ok"}


def test_an_idle_worker_holds_none_of_the_gpus_memory(doctor, in_workers, tmp_path):
    environment = in_workers(f"""
        import torch
        torch.cuda.is_initialized = lambda: True
        torch.cuda.empty_cache = lambda: open({str(tmp_path / "freed")!r}, "w").close()
    """)
    doctor("matrix", "--backend", "torch", "--op", "add", "--dtype", "float32", "--no-cache", env=environment)
    assert (tmp_path / "freed").exists()


def test_a_session_does_not_fall_back_as_it_is_made(doctor, in_workers):
    environment = in_workers("""
        import onnxruntime
        onnxruntime.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
        real = onnxruntime.InferenceSession._create_inference_session
        def create(self, providers, *arguments):
            self._fallback_providers = ["CPUExecutionProvider"]
            if "CUDAExecutionProvider" in providers:
                raise RuntimeError("the true cause")
            real(self, providers, *arguments)
        onnxruntime.InferenceSession._create_inference_session = create
    """)
    message = doctor(*ADD, "--no-cache", env=environment).cells["onnxruntime/cuda/float32/add"]["message"]
    assert message.startswith("RuntimeError: the true cause")


@pytest.mark.parametrize(("capability", "has_it"), [("7.5", False), ("7.0", False), ("8.0", True), ("[N/A]", True)])
def test_onnx_runtime_is_granted_tfloat32_only_on_a_card_that_has_it(nvidia_smi, monkeypatch, capability, has_it):
    monkeypatch.setenv("PATH", nvidia_smi(capability)["PATH"])
    monkeypatch.setattr(onnxruntime_ops, "_has_tfloat32", onnxruntime_ops._has_tfloat32.__wrapped__)
    assert execution_of([Kernel("conv", "Conv", CUDA, frozenset({"float"}))], "float32", "cuda").tfloat32 == has_it


@pytest.mark.parametrize(("hip", "major", "has_it"), [(None, 7, False), (None, 8, True), ("6.4", 9, False)])
def test_torch_is_granted_tfloat32_only_on_a_card_that_has_it(monkeypatch, hip, major, has_it):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    assert has_tfloat32("cuda") == has_it


def test_tensorrt_keeps_its_engines_for_one_state_of_the_model(tmp_path):
    (model := tmp_path / "model.onnx").touch()
    settings = _as_stored({"providers": provider_chain(TENSORRT)})
    first = _engine_cache(str(model), settings, {})["trt_engine_cache_path"]
    assert (os.path.isdir(first), _engine_cache(str(model), settings, {})["trt_engine_cache_path"]) == (True, first)
    os.utime(model, (0, 0))
    assert _engine_cache(str(model), settings, {})["trt_engine_cache_path"] != first
    assert _engine_cache(str(model), {"providers": [TENSORRT]}, {}) == {}  # as for a user's own file
    snippet = BACKENDS["onnxruntime"].usage("'m.onnx'", Device("tensorrt", TENSORRT), "float32", (1, 32))
    assert snippet.index("import tensorrt_libs") < snippet.index("trt_engine_cache_enable")


def test_openvino_probes_only_intels_gpus(monkeypatch):
    names = {"CPU": "AMD EPYC", "GPU.0": "NVIDIA GeForce RTX 4090 (dGPU)", "GPU.1": "Intel(R) UHD Graphics (iGPU)"}
    core = SimpleNamespace(available_devices=list(names), get_property=lambda device, _: names[device])
    monkeypatch.setattr(runtime, "core", lambda: core)
    assert [device.name for device in BACKENDS["openvino"].library().discover()] == ["cpu", "gpu.1"]


def test_a_windows_home_is_hidden_however_it_is_spelled(monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", lambda _: r"C:\Users\ann")
    assert "ann" not in scrubber()(r"C:\Users\ann\a 'C:\\Users\\ann\\b' C:/Users/ann/c")
