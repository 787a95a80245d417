"""The controls that clear the original, and the runtime's own passes, before a backend is blamed."""

import numpy as np
import onnxruntime
import pytest

import doctor as library

ORT = ("--backend", "onnxruntime", "--device", "cpu", "--dtype", "float32")
#: ONNX Runtime removes the Identity, and then fuses the other two into a node that has lost an input.
FUSES_BADLY = """g (float[n, 4] x, float[n, 4] d) => (float[n, 4] y) {
    inverse = Div(one, d)  same = Identity(x)  y = Mul(inverse, same)
}"""


def test_a_random_model_is_told_so_with_its_line_and_still_compared(run, torch_model):
    said = run("check", torch_model("x = self.linear(x)", "return F.dropout(x, 0.01)"), *ORT)
    assert said.lines("random") == [2]
    assert said.code == 0
    assert said["chosen"]["snr_db"] < 100


def test_a_model_that_keeps_state_gets_no_result(run, torch_model, tmp_path):
    model = torch_model("self.linear.bias.data += 1", "self.seen = x", "return self.linear(x)")
    said = run("optimize", model, *ORT, "-o", tmp_path / "out")
    assert (said.code, (tmp_path / "out").exists()) == (1, False)
    assert said.lines("keeps-state") == [1]


@pytest.mark.parametrize(("body", "expected"), [("F.dropout(x, 0.5, self.training)", ["training-mode"]), ("-x", [])])
def test_training_mode_is_named_only_if_it_matters(run, torch_model, body, expected):
    said = run("check", torch_model(f"return {body}", mode="train"), *ORT)
    assert (said.code, [finding["id"] for finding in said["findings"]]) == (0, expected)


def test_an_output_that_is_no_tensor_is_named(run, torch_model):
    said = run("check", torch_model("return {'y': -x, 'label': 'cat'}"), *ORT)
    assert "'label'" in said.finding("dropped-output")["cause"]


def test_one_random_node_does_not_turn_the_comparison_off(run, model, normal):
    text = (
        "g (float[n, 64] x) => (float[n, 64] y) { r = RandomNormalLike<scale = 0.05>(x)  p = Mul(x, k)  y = Add(p, r) }"
    )
    original = model(text, k=np.float32(1), name="original.onnx")
    same = run("check", model(text, k=np.float32(1)), "--against", original, *ORT)
    assert (same.code, same.blamed) == (0, {"random": {"r"}})
    assert run("check", model(text, k=np.float32(2)), "--against", original, *ORT).code == 1


@pytest.fixture
def badly_fused(model):
    path = model(FUSES_BADLY, one=np.float32(1))
    try:
        onnxruntime.InferenceSession(path)
    except Exception:
        return path
    pytest.skip("this release of ONNX Runtime loads it")


def test_a_bad_pass_is_named(check, badly_fused):
    said = check(badly_fused, "--dtype", "float32")
    assert said.code == 1
    assert "DivMulFusion" in said.finding("optimizer-bug")["title"]


def test_repair_and_optimize_get_round_a_bad_pass(run, repair, badly_fused, normal, tmp_path):
    feeds = {"x": normal(3, 4), "d": normal(3, 4)}
    (repaired,) = onnxruntime.InferenceSession(repair(badly_fused)[1]).run(None, feeds)
    assert run("optimize", badly_fused, *ORT, "-o", tmp_path / "out").code == 0
    for got in (repaired, library.load(tmp_path / "out")(**feeds)["y"]):
        assert np.allclose(got, feeds["x"] / feeds["d"])
