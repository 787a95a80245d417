"""A torch model's way to ONNX: what a trace would freeze, the other routes, and the code that the report prints."""

import runpy

import numpy as np
import onnxruntime
import pytest
import torch

import doctor as library

ORT = ("--backend", "onnxruntime", "--device", "cpu", "--dtype", "float32")


def built(name):
    return runpy.run_path(name.removesuffix(":build"))["build"]()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("dynamo=False", ["return self.linear(x)"]),
        ("dynamo=True", ["return self.linear(x) * int(x.shape[1] > 0) / x.shape[0] + torch.special.erfc(x)"]),
        ("torch.jit.script", ["if x.sum() > 0:", "    return self.linear(x)", "return -x"]),
    ],
)
def test_the_printed_code_makes_what_was_verified(run, torch_model, route, body, tmp_path, monkeypatch):
    name = torch_model(*body, example="torch.rand(1, 6, 8)")
    code = run("check", name, *ORT)["chosen"]["code"]
    assert route in code
    model, x = built(name)
    monkeypatch.chdir(tmp_path)
    exec(code, {"model": model, "example_inputs": (x,)})
    for other in (torch.rand(3, 11, 8), -torch.rand(1, 2, 8)):
        (got,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": other.numpy()})
        assert np.allclose(got, model(other).detach(), atol=1e-5)


def test_a_result_that_fixes_an_axis_refuses_other_sizes(run, torch_model, tmp_path):
    name = torch_model("steps = np.linspace(0, 1, int(x.shape[1]), dtype='float32')", "return x * float(steps.sum())")
    said = run("optimize", name, *ORT, "-o", tmp_path / "out")
    assert (said.code, said.lines("frozen-value")) == (0, [1])
    result = library.load(tmp_path / "out")
    assert np.allclose(result(x=np.ones((5, 6, 8)))["output"], 3)
    with pytest.raises(ValueError, match="takes x with the shape"):
        result(x=np.ones((2, 7, 8)))


def test_a_result_refuses_sizes_beyond_a_branch_that_was_never_taken(run, torch_model, tmp_path):
    name = torch_model("if x.shape[1] > 10 ** 6:", "    x = x[:, ::2]", "return -x")
    said = run("optimize", name, *ORT, "-o", tmp_path / "out")
    assert (said.code, said.lines("unproven-sizes")) == (0, [1])
    with pytest.raises(ValueError, match="verified up to"):
        library.load(tmp_path / "out")(x=np.ones((1, 10**6 + 1, 8), "float32"))


@pytest.mark.parametrize(
    ("body", "example", "later"),
    [
        (
            ["return torch.zeros(9, 8).index_add_(0, rows, x)"],
            "(torch.randn(4, 8), torch.tensor([0, 3, 5, 8]))",
            (torch.ones(3, 8), torch.tensor([2, 2, 2])),
        ),
        (
            ["return torch.atan2(x, rows)"],
            "(torch.randn(4, 8), torch.randn(4, 8))",
            (torch.tensor([[0.0, 0, 1, -1, 0, 2, 3, 4]]), torch.tensor([[-1.0, 0, 0, 0, 1, 2, -3, 4]])),
        ),
    ],
    ids=["repeated indices", "zeros among the values"],
)
def test_values_that_the_example_lacks_get_no_wrong_result(run, torch_model, body, example, later, tmp_path):
    name = torch_model(*body, arguments="x, rows", example=example)
    said = run("optimize", name, *ORT, "-o", tmp_path / "out")
    if said.code:
        assert said.lines("inaccurate") == [1]
    else:
        got = library.load(tmp_path / "out")(x=later[0].numpy(), rows=later[1].numpy())["output"]
        assert np.allclose(got, built(name)[0](*later), atol=1e-4)


def test_a_torchscript_module_converts(run, torch_model, tmp_path):
    torch_model("return self.linear(x).tanh()")
    with open(tmp_path / "net.py", "a") as file:
        file.write("\ndef scripted():\n    model, x = build()\n    return torch.jit.script(model), x\n")
    said = run("check", f"{tmp_path / 'net.py'}:scripted", *ORT)
    assert (said.code, said["findings"]) == (0, [])


@pytest.mark.parametrize(
    ("body", "example", "corner"),
    [
        (["return x * (rows // 4)[..., None]"], "torch.randint(9, (2, 5))", -np.ones((2, 5), "int64")),
        (
            ["return F.scaled_dot_product_attention(x, x, x, rows[:, None])"],
            "torch.ones(2, 5) > 0",
            np.zeros((2, 5), bool),
        ),
        (["return x.sum(1) + rows.sum() if rows.numel() else -x.sum(1)"], "torch.ones(7)", np.ones(0, "float32")),
    ],
    ids=["negative", "all padding", "empty"],
)
def test_a_result_is_right_in_a_corner_or_refuses_it(run, torch_model, body, example, corner, normal, tmp_path):
    name = torch_model(*body, arguments="x, rows", example=f"(torch.randn(2, 5, 8), {example})")
    said, x = run("optimize", name, *ORT, "-o", tmp_path / "out"), normal(2, 5, 8)
    assert said.code == 0
    try:
        got = library.load(tmp_path / "out")(x=x, rows=corner)["output"]
    except ValueError as error:
        assert "this result is wrong" in str(error) and "rows" in said.finding("wrong-in-a-corner")["cause"]
    else:
        assert np.allclose(got, built(name)[0](torch.tensor(x), torch.tensor(corner)), atol=1e-4)


def test_branches_that_meet_at_their_threshold_are_tried_far_beyond_it(run, torch_model, tmp_path):
    body = "if step >= 1000:", "    return x", "return x * step / 1000"
    name = torch_model(*body, arguments="x, step", example="(torch.randn(2, 8), torch.tensor(10))")
    assert run("optimize", name, *ORT, "-o", tmp_path / "out").lines("frozen-branch") == [1]
    assert np.allclose(library.load(tmp_path / "out")(x=np.ones((2, 8)), step=np.array(5000))["output"], 1)


def test_a_write_through_a_view_that_a_trace_loses_is_placed(run, torch_model):
    said = run("check", torch_model("h = self.linear(x)", "h.view(-1, 2, 4)[:, 0].mul_(2)", "return h"), *ORT)
    assert said.lines("inaccurate") == [2]


def test_torchs_own_encoder_with_a_padding_mask_converts(run, tmp_path):
    (tmp_path / "net.py").write_text("""
import torch
class Net(torch.nn.TransformerEncoder):
    def forward(self, x, padding):
        return super().forward(x, src_key_padding_mask=padding)[:, 0]
def build():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return Net(layer, 1).eval(), (torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]]))
""")
    assert run("check", f"{tmp_path / 'net.py'}:build", *ORT).code == 0
