"""`supports`, `require`, and the package's public names."""

import pickle
import sys

import numpy as np
import pytest
import torch

import doctor


@pytest.mark.parametrize("dtype", [torch.float16, np.float16, np.dtype("float16"), "fp16"])
def test_every_spelling_of_a_dtype_is_one_cell(dtype):
    outcome = doctor.supports("conv2d", dtype=dtype, device=torch.device("cpu"))
    assert outcome
    assert outcome.cell.id == "torch/cpu/float16/conv2d"


def test_a_refused_op_is_false_and_says_why():
    outcome = doctor.supports("cdist", "half")
    assert not outcome
    assert "not implemented for 'Half'" in str(outcome)
    assert "float32 (checked)" in repr(outcome)


def test_an_emulated_op_works_unless_native_is_asked_for():
    asked = {"dtype": "float64", "backend": "openvino"}
    assert doctor.supports("relu", **asked).status == "emulated"
    assert doctor.supports("relu", **asked)
    assert not doctor.supports("relu", **asked, native=True)
    with pytest.raises(doctor.Incompatible, match="emulates"):
        doctor.require("relu", **asked, native=True)


def test_require_raises_with_the_cause_and_the_checked_fix():
    doctor.require("conv2d", "layer_norm")
    with pytest.raises(doctor.Incompatible, match="2 required ops in float16: cdist and rfft") as caught:
        doctor.require("conv2d", "cdist", "rfft", dtype="fp16")
    error = pickle.loads(pickle.dumps(caught.value))
    assert "not implemented for 'Half'" in error.cause
    assert "float32 (checked)" in error.fix


def test_an_absent_device_is_named():
    absent = "xpu" if torch.backends.mps.is_available() else "mps"
    assert doctor.supports("conv2d", device=absent).status == "unavailable"
    with pytest.raises(doctor.Incompatible, match=f"cannot use {absent}"):
        doctor.require("conv2d", device=absent)


def test_a_misspelt_name_is_bad_usage():
    with pytest.raises(doctor.UsageError, match="Did you mean 'conv2d'"):
        doctor.supports("conv2")
    with pytest.raises(doctor.UsageError, match="at least one op"):
        doctor.require()


def test_a_script_shares_the_cache_and_imports_nothing_heavy(script):
    code = """
import sys, doctor
print([name for name in sys.modules if name.startswith(("doctor.", "matrix", "probes"))])
print(doctor.supports("conv2d").cached, doctor.supports("softmax").cached, {"numpy", "torch"} & set(sys.modules))
"""
    script(sys.executable, code)
    assert script(sys.executable, code).splitlines() == ["[]", "True True set()"]


def test_the_public_names():
    assert {"supports", "require", "preflight", "best_dtype", "fallbacks", "check_calibration"} < set(doctor.__all__)
    assert set(doctor.__all__) < set(dir(doctor))
    assert all(getattr(doctor, name).__name__ == name for name in doctor.__all__)
    assert not hasattr(doctor, "support")
