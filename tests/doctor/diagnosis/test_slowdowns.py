"""Why a lower precision gains nothing, from real profiles where this machine can give them."""

import numpy as np
import pytest

from doctor.diagnosis.slowdowns import explain
from probes.api.models import ONNX, ModelFile, Quantization, RunnerConfig, Target
from probes.api.trials import KernelTime
from probes.backends import BACKENDS

INT8 = Target("onnxruntime", "cpu", "int8", Quantization.STATIC)
SETTINGS = {
    "onnxruntime": {"providers": ["CPUExecutionProvider"], "threads": 1},
    "openvino": {"device": "CPU", "config": {"INFERENCE_PRECISION_HINT": "f32"}, "usual_shapes": None, "threads": 1},
}


@pytest.fixture
def profile(model, normal, tmp_path):
    def of(body, backend="onnxruntime", **weights):
        path = model(f"m (float[256, 512] x) => (float[256, N] y) {{ {body} }}", **weights)
        np.savez(tmp_path / "call.npz", x=normal(256, 512))
        config = RunnerConfig(backend, ModelFile(str(path), ONNX), SETTINGS[backend], ("y",))
        return BACKENDS[backend].library().profile(config, str(tmp_path / "call.npz"))

    return of


@pytest.mark.parametrize("backend", SETTINGS)
def test_products_that_stay_in_float(profile, normal, backend):
    kernels = profile("a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, w)", backend, w=normal(512, 512))
    cause, detail = explain(INT8, kernels, kernels, "")
    assert (cause, detail.partition(", and")[0]) == ("fallback", "2 of its 2 products run in float32")


@pytest.mark.parametrize("backend", SETTINGS)
def test_time_that_is_not_in_products(profile, normal, backend):
    kernels = profile("a, at = TopK(x, k)  y = MatMul(a, w)", backend, k=np.int64([256]), w=normal(256, 2))
    cause, detail = explain(INT8, kernels, kernels, "")
    assert (cause, detail.split()[-1]) == ("elsewhere", "TopK")


def test_conversions_around_a_small_product(profile, normal):
    weights = {"w": normal(512, 1), "q": np.ones((512, 1), np.int8)}
    full = profile("y = MatMul(x, w)", **weights)
    step = "i{0}, s{0}, z{0} = DynamicQuantizeLinear(f{0})  f{1} = DequantizeLinear(i{0}, s{0}, z{0}) "
    steps = "f0 = Identity(x) " + "".join(step.format(number, number + 1) for number in range(9))
    lower = profile(f"{steps} a = MatMulInteger(i8, q, z8)  y = Cast<to = 1>(a)", **weights)
    cause, detail = explain(INT8, lower, full, "")
    assert cause == "conversions"
    assert "uantizeLinear" in detail


@pytest.mark.parametrize(
    ("target", "features", "cause"),
    [
        (INT8, "sse2 avx2", "no-instructions"),
        (INT8, "avx2 avx_vnni", "slow-kernels"),
        (INT8, "", "slow-kernels"),
        (INT8._replace(device="cuda"), "avx2", "slow-kernels"),
        (INT8._replace(quantization=Quantization.WEIGHTS), "avx2", "weights-only"),
        (Target("torch", "cpu", "bfloat16"), "avx2 avx512_vnni", "no-instructions"),
        (Target("torch", "cpu", "bfloat16"), "asimd bf16", "slow-kernels"),
    ],
)
def test_instructions_are_blamed_only_where_the_cpu_lacks_them(target, features, cause):
    full, lower = (
        KernelTime("MatMul", "product", "float32", 5.0),
        KernelTime("MatMul", "product", target.dtype, 8.0, "ref"),
    )
    found = explain(target, [lower], [full], features)
    assert found.cause == cause
    assert "(ref) take 1.6x" in found.detail


def test_slow_products_are_blamed_even_if_they_were_few():
    gelu, target = KernelTime("Gelu", "other", "float32", 7.0), Target("torch", "cpu", "bfloat16")
    full, lower = KernelTime("mm", "product", "float32", 3.0), KernelTime("mm", "product", "bfloat16", 60.0)
    assert explain(target, [lower, gelu], [full, gelu], "avx2").cause == "no-instructions"


def test_weights_that_were_not_rounded_are_a_fallback():
    target, kernels = INT8._replace(quantization=Quantization.WEIGHTS), [KernelTime("LSTM", "product", "float32", 5.0)]
    causes = [explain(target, kernels, kernels, "", size_share).cause for size_share in (0.97, 0.3)]
    assert causes == ["fallback", "weights-only"]


def test_a_branch_is_not_blamed_for_the_products_in_it():
    kernels = [KernelTime("If", "other", "float32", 11.0), KernelTime("MatMul", "product", "float32", 5.0)]
    assert explain(INT8, kernels, kernels, "").cause == "fallback"


def test_a_profile_that_shows_a_gain_blames_nothing():
    relu, full = KernelTime("Relu", "other", "float32", 0.1), KernelTime("MatMul", "product", "float32", 10.0)
    assert explain(INT8, [full._replace(dtype="int8", milliseconds=5.0), relu], [full, relu], "avx2") is None


def test_without_a_profile_nothing_is_claimed():
    assert explain(INT8, [], [], "avx2") is None
