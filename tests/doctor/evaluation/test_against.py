"""`doctor check --against`: a model that another tool made."""

import runpy

import numpy as np
import pytest
import torch

ORT = ("--backend", "onnxruntime", "--device", "cpu")
DETECTOR = """g (float[n, 20, 8] x) => (float[n, 20, 5] y) {{
    raw = MatMul(x, b)  boxes = Mul(raw, pixels)  logit = MatMul(x, s)  scores = Sigmoid(logit)  {}
}}"""
JOINED = "y = Concat<axis = 2>(boxes, scores)"
ONE_SCALE = (
    "both = Concat<axis = 2>(boxes, scores)  q = QuantizeLinear(both, step, zero)  y = DequantizeLinear(q, step, zero)"
)


def exported(name, path, **options):
    model, x = runpy.run_path(name.removesuffix(":build"))["build"]()
    axes = {"data": {0: "rows", 1: "steps"}}
    torch.onnx.export(model, (x,), path, input_names=["data"], dynamic_axes=axes, dynamo=False, **options)
    return path


def test_scores_that_collapse_beside_pixels_are_found_and_placed(run, model, normal):
    weights = {"b": normal(8, 4), "s": normal(8, 1), "pixels": np.float32(50)}
    original = model(DETECTOR.format(JOINED), name="float.onnx", **weights)
    quantized = model(DETECTOR.format(ONE_SCALE), step=np.float32(6), zero=np.int8(0), **weights)
    said = run("check", quantized, "--against", original, *ORT)
    assert said.code == 1
    assert said["paths"][0]["snr_db"] > 30
    assert "at 4 along axis -1" in said.finding("inaccurate")["cause"]
    assert said.blamed["inaccurate"] in ({"q"}, {"y"})
    assert run("check", original, "--against", original, *ORT).code == 0


def test_the_first_node_that_differs_is_named(run, model, normal):
    text = "g (float[n, 8] x) => (float[n, 8] y) {{ a = MatMul(x, w)  b = {}(a)  c = MatMul(b, w)  y = Neg(c) }}"
    weight = normal(8, 8)
    original = model(text.format("Tanh"), w=weight, name="original.onnx")
    said = run("check", model(text.format("Sigmoid"), w=weight), "--against", original, *ORT)
    assert (said.code, said.blamed) == (1, {"inaccurate": {"b"}})
    assert said.finding("inaccurate")["title"] == "The model differs from its original"


def test_a_users_own_export_is_held_against_the_module(run, torch_model, tmp_path):
    healthy = torch_model("return self.linear(x).relu()")
    assert run("check", exported(healthy, tmp_path / "good.onnx"), "--against", healthy, *ORT).code == 0
    branching = torch_model("if x.shape[1] > 50:", "    x = x * 2", "return self.linear(x)")
    said = run("check", exported(branching, tmp_path / "bad.onnx"), "--against", branching, *ORT)
    assert (said.code, said.lines("frozen-branch")) == (1, [1])


def test_a_result_folder_is_held_against_its_original(run, model, normal, tmp_path):
    text = "g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }"
    original, other = model(text, w=normal(8, 8)), model(text, w=normal(8, 8), name="other.onnx")
    run("optimize", original, *ORT, "--dtype", "float32", "-o", tmp_path / "out")
    assert [run("check", tmp_path / "out", "--against", one).code for one in (original, other)] == [0, 1]


@pytest.mark.parametrize(
    ("inputs", "words"), [("float[n, 9] x", "the original takes"), ("float[n, 8] x, float[1] k", "no input for it")]
)
def test_an_original_that_takes_other_inputs_is_refused(refused, model, inputs, words):
    original = model("g (float[n, 8] x) => (float[n, 8] y) { y = Neg(x) }", name="original.onnx")
    assert words in refused("check", model(f"g ({inputs}) => (float[n, m] y) {{ y = Neg(x) }}"), "--against", original)


def test_wrong_weights_are_not_blamed_on_a_branch_and_an_unreached_one_is_no_silent_tick(run, torch_model, tmp_path):
    lines = "if x.sum() == 12345:", "    x = x * 2"
    name = torch_model(*lines, "return self.linear(x)")
    path = exported(name, tmp_path / "model.onnx")
    said = run("check", path, "--against", name, *ORT)
    assert (said.code, said.lines("not-examined")) == (0, [1])
    said = run("check", path, "--against", torch_model(*lines, "return -self.linear(x)"), *ORT)
    assert (said.code, said.lines("inaccurate")) == (1, [3])


def test_an_original_that_does_not_load_is_bad_input(refused, model, normal, tmp_path):
    import openvino

    path = model("g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    openvino.save_model(openvino.Core().read_model(path), tmp_path / "original.xml")
    (tmp_path / "original.bin").unlink()
    assert "cannot load" in refused("check", path, "--against", tmp_path / "original.xml")


def test_a_lost_branch_on_a_marker_is_not_taken_for_a_tie(run, torch_model, tmp_path):
    name = torch_model("if (x == -999).any():", "    x = x.masked_fill(x == -999, 0)", "return self.linear(x)")
    said = run("check", exported(name, tmp_path / "model.onnx"), "--against", name, *ORT)
    assert (said.code, said.lines("frozen-branch")) == (1, [1])
