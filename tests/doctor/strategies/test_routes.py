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
        (
            ["return F.scaled_dot_product_attention(x, x, x, rows[:, None])"],
            "(torch.randn(2, 5, 8), torch.ones(2, 5, dtype=torch.bool))",
            (torch.ones(1, 5, 8), torch.zeros(1, 5, dtype=torch.bool)),
        ),
    ],
    ids=["repeated indices", "zeros among the values", "a row that is all padding"],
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
