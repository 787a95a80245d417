"""What only an accelerator or Windows would show, on the real libraries with a stand-in for the hardware."""

import os
import warnings

import pytest
import torch

import doctor as library
from doctor.diagnosis.devices import cuda_torch
from doctor.privacy import scrubber
from probes.api.models import ExportedProgram
from probes.api.outcome import works
from probes.backends.onnxruntime import CUDA
from probes.backends.onnxruntime.library import placement_of
from probes.backends.onnxruntime.ops import execution_of
from probes.backends.onnxruntime.sessions import Kernel
from probes.backends.torch import loaders
from probes.backends.torch.adapter import adapter_of
from probes.backends.torch.ops import sent_to_cpu
from probes.runtime.in_process import quietly
from probes.workload import measure

LISTS_CUDA = """
    import onnxruntime
    onnxruntime.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    real = onnxruntime.InferenceSession.__init__
    def start(self, model, options=None, providers=()):
        if "CUDAExecutionProvider" in providers:
            {}
        real(self, model, options, providers=providers)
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


def test_an_old_card_gets_a_build_that_still_has_its_kernels():
    assert [cuda_torch("580.1", capability)[-5:] for capability in (6.1, 8.9, None)] == ["cu126", "cu130", "cu130"]


def test_a_windows_home_is_hidden_however_it_is_spelled(monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", lambda _: r"C:\Users\ann")
    assert "ann" not in scrubber()(r"C:\Users\ann\a 'C:\\Users\\ann\\b' C:/Users/ann/c")
