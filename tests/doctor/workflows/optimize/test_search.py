"""The search for an int8 that passes: its settings, the layers that it keeps in float, and its cache."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import doctor as library
from doctor.evaluation import build_cache
from matrix.session import Session, Settings
from probes.api.backend import RunnerOptions
from probes.api.models import ONNX, ModelFile, RunnerConfig
from probes.api.recipes import BuildRequest
from probes.api.trials import Sample
from probes.backends import BACKENDS
from probes.backends.onnxruntime.recipes import DynamicInt8, Smooth
from probes.backends.openvino.recipes import SaveIr
from probes.runtime import trial

SMALLEST_INT8 = ("--dtype", "int8", "--goal", "size")
CHAIN = """m (float[N, 256] x) => (float[N, 256] y) {
    a = MatMul(x, w1)  b = MatMul(a, w2)  c = MatMul(b, w3)  d = MatMul(c, w4)  y = MatMul(d, w5) }"""


def truth(path, x):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]


def rotations(normal, number):
    return {f"w{at + 1}": np.linalg.qr(normal(256, 256))[0].astype(np.float32) for at in range(number)}


@pytest.fixture
def delicate(model, normal):
    """The large weights of ``c`` meet two equal inputs and cancel. Rounding leaves nothing of its small ones."""
    weights = rotations(normal, 5)
    weights["w2"][:, 1::2] = weights["w2"][:, ::2]
    weights["w3"] += np.repeat(4 * normal(128, 256), 2, 0) * np.tile([[1], [-1]], (128, 1)).astype(np.float32)
    return model(CHAIN, **weights)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "nncf"])
def test_the_layer_to_blame_is_found_wherever_it_lies(run, delicate, data, normal, out, snr, backend):
    said = run("optimize", delicate, "-o", out, "--inputs", data(), "--backend", backend, *SMALLEST_INT8)
    assert said["chosen"]["float_layers"] == ["c"]
    assert "1 layer kept in float" in said["chosen"]["reason"]
    x = normal(9, 256)
    assert snr(truth(delicate, x), library.load(out)(x=x)["y"]) > 20


def test_the_convolution_to_blame_is_found(run, model, data, normal, out):
    weights = {f"w{at}": normal(32, 32, 1, 1) / 4 for at in "1234"}
    weights["w1"][1::2] = weights["w1"][::2]
    weights["w2"] += np.repeat(30 * normal(32, 16, 1, 1), 2, 1) * np.float32([1, -1] * 16)[:, None, None]
    body = "a = Conv(x, w1)  b = Conv(a, w2)  r = Relu(b)  c = Conv(r, w3)  s = Add(c, r)  y = Conv(s, w4)"
    path = model(f"m (float[N, 32, 8, 8] x) => (float[N, 32, 8, 8] y) {{ {body} }}", **weights)
    inputs = data(make=lambda: {"x": normal(1, 32, 8, 8)})
    said = run("optimize", path, "-o", out, "--inputs", inputs, "--backend", "onnxruntime", *SMALLEST_INT8)
    assert said["chosen"]["id"] == "onnxruntime/cpu/int8#static"
    assert set(said["chosen"]["float_layers"]) - {"s"} == {"b"}  # the sum costs no room


@pytest.mark.parametrize("outputs", ["every, last", '"", last'])
def test_an_lstm_is_quantized_and_measured(run, model, data, normal, out, snr, outputs):
    body = f"{outputs} = LSTM<hidden_size = 128>(x, w, r)  y = MatMul(last, head)"
    weights = {"w": normal(1, 512, 256) / 16, "r": normal(1, 512, 128) / 16, "head": normal(128, 8)}
    path = model(f"m (float[6, N, 256] x) => (float[1, N, 8] y) {{ {body} }}", **weights)
    inputs = data(make=lambda: {"x": normal(6, 2, 256)})
    said = run("optimize", path, "-o", out, "--inputs", inputs, "--backend", "onnxruntime", *SMALLEST_INT8)
    assert said["chosen"]["size_bytes"] < path.stat().st_size / 3
    x = normal(6, 3, 256)
    assert snr(truth(path, x), library.load(out)(x=x)["y"]) > 20
    calls = sorted(map(str, inputs.iterdir()))[:2]
    lstm, head = DynamicInt8().sensitivity(BuildRequest(ModelFile(str(path), ONNX), (), str(out), calls, calls))
    assert (lstm.work, head.work) == (6 * 2 * 256 * 512, 2 * 128 * 8)
    assert lstm.noise > 0


def test_the_weights_of_a_gemm_are_rounded_in_blocks(run, model, data, normal, out):
    text = "m (float[N, 256] x) => (float[N, 256] y) { y = Gemm<transB = 1>(x, w, bias) }"
    path = model(text, w=normal(256, 256), bias=normal(256))
    said = run("optimize", path, "-o", out, "--inputs", data(), "--backend", "onnxruntime", *SMALLEST_INT8)
    weights = next(one for one in said["paths"] if one["id"] == "onnxruntime/cpu/int8#weights")
    assert (weights["status"], weights["size_bytes"] < path.stat().st_size / 3) == ("ok", True)


def test_loud_channels_are_smoothed_and_verified_on_other_inputs(run, model, data, normal, out, snr):
    weights, loudness = rotations(normal, 5), np.float32([300] * 2 + [1] * 254)
    weights["w2"] *= loudness
    weights["w3"] /= loudness[:, None]
    path = model(CHAIN, **weights)
    said = run("optimize", path, "-o", out, "--inputs", data(), "--backend", "onnxruntime", *SMALLEST_INT8)
    dynamic = next(one for one in said["paths"] if one["id"] == "onnxruntime/cpu/int8#dynamic")
    assert (dynamic["status"], dynamic["verified_calls"]) == ("ok", 20)
    assert "SmoothQuant by layer" in dynamic["steps"]
    assert "float_layers" not in dynamic
    x = normal(9, 256)
    assert snr(truth(path, x), library.load(out)(x=x)["y"]) > 20


@pytest.mark.parametrize(("middle", "setting"), [("Softmax", "SmoothQuant alpha 0.6"), ("Relu", "mixed preset")])
def test_settings_that_cost_no_speed_come_before_layers_in_float(doctor, model, data, normal, out, middle, setting):
    body = f"a = MatMul(x, w1)  b = {middle}(a)  c = MatMul(b, w2)  y = MatMul(c, w3)"
    path = model(f"m (float[N, 256] x) => (float[N, 256] y) {{ {body} }}", **rotations(normal, 3))
    done = doctor(
        "optimize", path, "-o", out, "--inputs", data(), "--backend", "nncf", "--fidelity", 90, *SMALLEST_INT8
    )
    before, after = done.err.split("measuring the error of each layer")
    assert all(step in before for step in (setting, "min-max ranges", "no bias correction"))
    assert "kept in float" not in before
    assert (done.code, "cannot be measured" in after) == (1, False)


class TestBuildCache:
    @pytest.fixture
    def builds(self, run, delicate, data, out, tmp_path, monkeypatch):
        """Optimizes, and gives the steps that were really built."""
        monkeypatch.setenv("DOCTOR_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setattr(build_cache, "LEAST_SECONDS", 0)
        inputs, steps, through = data(), [], build_cache.BuildCache.through

        def counting(self, model, step, request, build):
            return through(self, model, step, request, lambda: steps.append(step) or build())

        def command(*flags):
            steps.clear()
            said = run(
                "optimize", delicate, "-o", out, "--inputs", inputs, "--backend", "onnxruntime", *SMALLEST_INT8, *flags
            )
            assert said["chosen"]["snr_db"] > 20
            return list(steps)

        monkeypatch.setattr(build_cache.BuildCache, "through", counting)
        return command

    def test_a_second_run_builds_nothing_unless_the_cache_is_off(self, builds):
        first = builds()
        assert any(step.endswith(".sensitivity") for step in first)
        assert builds("--fidelity", 21) == []
        assert builds("--no-cache") == first

    def test_other_weights_and_other_inputs_are_built_again(self, builds, delicate, tmp_path, normal):
        first, content = builds(), bytearray(delicate.read_bytes())
        content[-2000:-1992] = bytes(8)  # in the last weight
        delicate.write_bytes(content)
        assert builds() == first
        np.savez(tmp_path / "data" / "01.npz", x=normal(4, 256))
        assert builds() == first

    def test_a_damaged_entry_is_built_again(self, builds, tmp_path):
        first = builds()
        for entry in (tmp_path / "cache" / "builds").iterdir():
            if (model := entry / "files" / "model.onnx").exists():
                model.write_bytes(model.read_bytes()[:-9] + bytes(9))
            else:
                (entry / "record.json").write_text("{")
        assert builds() == first
        assert builds() == []

    def test_it_stays_within_its_room(self, builds, tmp_path, monkeypatch):
        (old := tmp_path / "cache" / "builds" / "old").mkdir(parents=True)
        (old / "record.json").write_bytes(bytes(20_000_000))
        monkeypatch.setattr(build_cache, "MOST_BYTES", 20_000_001)
        builds()
        assert not old.exists()
        assert builds() == []


@pytest.mark.parametrize("backend", ["onnxruntime", "nncf"])
def test_the_recipes_work_on_the_2023_stack(stack, delicate, data, backend):
    calls, quantizer = sorted(map(str, data(8).iterdir())), BACKENDS[backend].int8_quantizer()
    with Session(Settings(stack("2023"))) as session:

        def request(path):
            return BuildRequest(ModelFile(str(path), quantizer.takes), (), session.workspace(), calls[:1], calls)

        run = session.executor(backend).run
        prepared = run((Smooth() if backend == "onnxruntime" else SaveIr()).build, request(delicate)).path
        assert max(run(quantizer.sensitivity, request(prepared)), key=lambda layer: layer.noise).nodes == ("c",)
        built = run(replace(quantizer, keep=("c",)).build, request(prepared)).path
        runtime = BACKENDS[BACKENDS[backend].runtime]
        settings = runtime.settings(RunnerOptions(session.backend(runtime.name).device("cpu"), "float32", 1, (), None))
        config = RunnerConfig(runtime.name, ModelFile(built, quantizer.gives), settings, ("y",))
        products = [
            kernel.dtype for kernel in run(trial.profile, config, Sample(calls[0], "")) if kernel.role == "product"
        ]
    assert sorted(products) == ["float32", *["int8"] * 4]
