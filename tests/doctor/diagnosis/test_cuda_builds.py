"""The builds that a fix names, for each driver and card."""

import pytest

from doctor.diagnosis.cuda_builds import CudaSetup


@pytest.mark.parametrize(
    ("driver", "capability", "build"),
    [
        ("580.1", 8.9, "cu130"),
        ("580.1", None, "cu130"),
        ("580.1", 6.1, "cu126"),
        ("580.1", 12.0, "cu130"),
        ("572.16", 8.9, "cu126"),
        ("572.16", 12.0, "cu128"),
        ("470.1", 7.5, "cu118"),
        ("", None, "cu126"),
    ],
)
def test_torch_fits_the_driver_and_the_card(driver, capability, build):
    assert CudaSetup(driver, capability).torch().endswith(build)


def test_what_was_built_against_torch_goes_with_it():
    assert " torch torchvision --index-url" in CudaSetup("580.1").torch({"torchvision": "0.29.1", "numpy": "2"})


@pytest.mark.parametrize(
    ("setup", "cuda"),
    [
        (CudaSetup("580.1", 8.9), 13),
        (CudaSetup("580.1", 8.9, "13.0"), 13),
        (CudaSetup("580.1", 8.9, "12.6"), 12),
        (CudaSetup("580.1", 7.0), 12),
        (CudaSetup("550.5", 8.9), 12),
    ],
)
def test_onnx_runtime_and_tensorrt_fit_the_driver_and_torch(setup, cuda):
    assert ("<1.27" in setup.onnxruntime()) == (cuda == 12)
    assert setup.tensorrt("") == f'install "tensorrt-cu{cuda}==10.*"'


def test_tensorrt_is_the_release_that_did_not_load():
    assert "==8.*" in CudaSetup("550.5").tensorrt("libnvinfer.so.8: cannot open shared object file")
