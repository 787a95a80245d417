"""The search for an int8 that passes: its settings, the layers that it keeps in float, and its cache."""

import json

import numpy as np
import onnxruntime
import pytest

import doctor as library
from doctor.evaluation import build_cache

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
    assert said["chosen"]["float_layers"] in (["b"], ["a", "b"])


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
        monkeypatch.setattr(build_cache, "MOST_BYTES", 2_500_000)
        builds()
        files = [path for path in (tmp_path / "cache" / "builds").rglob("*") if path.is_file()]
        assert 0 < sum(path.stat().st_size for path in files) <= 2_500_000


def test_a_graph_is_compiled_for_its_one_size_and_still_takes_others(run, model, data, normal, out, snr):
    """What depends on the input's size alone is most of its work."""
    body = """size = Shape(x)  ones = ConstantOfShape<value = float[1] {1.0}>(size)
        tall = Tile(ones, repeats)  a = MatMul(tall, w)  b = Tanh(a)  c = MatMul(b, w)
        bias = ReduceMean<axes = [0]>(c)  y = Add(x, bias)"""
    text = f"m (float[N, 256] x) => (float[N, 256] y) {{ {body} }}"
    path = model(text, w=normal(256, 256) / 16, repeats=np.int64([200, 1]))
    said = run("optimize", path, "-o", out, "--inputs", data(), "--backend", "onnxruntime", "--dtype", "fp32")
    assert said["chosen"]["id"] == "onnxruntime/cpu/float32#tuned"
    assert json.loads((out / "manifest.json").read_text())["settings"]["usual_sizes"] == {"N": 4}
    result = library.load(out)
    assert all(snr(truth(path, x), result(x=x)["y"]) > 100 for x in (normal(4, 256), normal(7, 256), normal(4, 256)))
