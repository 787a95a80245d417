"""Inputs that set a size or a rate are varied too, but not until they fill the memory."""

import numpy as np
import pytest

from doctor.models import stress
from doctor.models.model import open_onnx

ORT = ("--backend", "onnxruntime", "--device", "cpu")
PICTURE = "g (float[1, 2, 4, 4] x, float[{}] setting) => (float[a, b, h, w] y) {{ {} }}"
BY_SCALES = "y = Resize(x, , setting)"
TO_A_SIZE = (
    "sides = Cast<to = 7>(setting)  rest = Constant<value_ints = [1, 2]>()  size = Concat<axis = 0>(rest, sides)"
    "  y = Resize(x, , , size)"
)
RESIZING = {"scales": (BY_SCALES, [1, 1, 2, 3]), "size": (TO_A_SIZE, [600, 900])}


@pytest.fixture(params=RESIZING)
def resizing(request, model, npz, normal):
    """A function that saves the model with some nodes that turn ``x`` into ``changed`` first, and its inputs."""
    nodes, setting = RESIZING[request.param]

    def save(first, name):
        return model(PICTURE.format(len(setting), f"{first}  {nodes.replace('(x,', '(changed,')}"), name=name)

    return save, npz(x=np.tanh(normal(1, 2, 4, 4)), setting=np.float32(setting))


def test_a_model_that_is_told_its_output_size_passes(check, resizing):
    save, inputs = resizing
    said = check(save("changed = Identity(x)", "model.onnx"), "--inputs", inputs)
    assert (said.code, said["findings"]) == (0, [])


def test_such_a_model_is_still_compared_on_large_values(run, resizing):
    save, inputs = resizing
    original = save("changed = Identity(x)", "original.onnx")
    clipped = save("top = Constant<value_float = 20.0>()  changed = Min(x, top)", "clipped.onnx")
    said = run("check", clipped, "--against", original, "--inputs", inputs, *ORT)
    assert "x 100 times as large" in said.finding("inaccurate")["cause"]


@pytest.mark.parametrize(
    ("example", "misread"),
    [
        ([1, 1, 1, 1], "scales = Constant<value_floats = [1.0, 1.0, 1.0, 1.0]>()"),
        ([1, 1, 2, 2], "scales = Floor(setting)"),
        ([1, 1, 2, 2], "order = Constant<value_ints = [0, 1, 3, 2]>()  scales = Gather(setting, order)"),
    ],
    ids=["frozen", "rounded", "swapped"],
)
def test_scales_that_are_misread_are_found(run, model, npz, normal, example, misread):
    resize = 'y = Resize<mode = "linear">(x, , scales)'
    original = model(PICTURE.format(4, f"scales = Identity(setting)  {resize}"), name="original.onnx")
    other, inputs = (
        model(PICTURE.format(4, f"{misread}  {resize}")),
        npz(x=normal(1, 2, 4, 4), setting=np.float32(example)),
    )
    said = run("check", other, "--against", original, "--inputs", inputs, *ORT)
    assert "with setting" in said.finding("inaccurate")["cause"]


def test_a_rate_of_dropout_is_never_made_tiny(model, normal):
    text = "g (float[3, 4, 5] x, float rate, bool training) => (float[3, 4, 5] y) { y = Dropout(x, rate, training) }"
    call = {"x": normal(3, 4, 5), "rate": np.array(0, np.float32), "training": np.array(True)}
    rates = {float(case.call["rate"]) for case in stress.cases(call, open_onnx(str(model(text))), {})}
    assert min(rates - {0}) > 0.1


def test_a_signal_that_also_sets_a_length_still_gets_large_values(run, model, npz):
    text = """g (float[6] x) => (float[n] steps, float[6] y) {{
        total = ReduceSum<keepdims = 0>(x)  steps = Range(one, total, one)  y = {}
    }}"""
    original = model(text.format("Identity(x)"), name="original.onnx", one=np.float32(1))
    clipped = model(text.format("Min(x, top)"), one=np.float32(1), top=np.float32(50))
    said = run("check", clipped, "--against", original, "--inputs", npz(x=np.float32([1, 2, 3, 4, 5, 6])), *ORT)
    assert "x 100 times as large" in said.finding("inaccurate")["cause"]


def test_a_stress_case_that_spoils_the_originals_process_is_left_out(run, torch_model):
    lines = "if x.abs().max() > 50:", "    raise RuntimeError('could not create a primitive')", "return self.linear(x)"
    said = run("check", torch_model(*lines), "--backend", "torch", "--device", "cpu", "--dtype", "float32")
    assert said.code == 0
    assert "stress case" in said.finding("not-examined")["cause"]


@pytest.mark.parametrize("frozen", ["overlap", "least"])
def test_a_frozen_threshold_is_found_in_a_model_that_ranks(run, check, model, npz, frozen):
    text = """g (float[1, 40, 4] boxes, float[1, 1, 40] scores, float[1] overlap, float[1] least) => (int64[n, 3] y) {{
        y = NonMaxSuppression(boxes, scores, most, {})
    }}"""
    half, random = np.float32([0.5]), np.random.default_rng(0)
    original = model(text.format("overlap, least"), name="original.onnx", most=np.int64([40]))
    other = model(text.format("overlap, least".replace(frozen, "half")), most=np.int64([40]), half=half)
    corners = 0.5 * random.random((1, 40, 2), np.float32)
    boxes = np.concatenate([corners, corners + 0.5], -1)
    inputs = npz(boxes=boxes, scores=random.random((1, 1, 40), np.float32), overlap=half, least=half)
    assert check(original, "--inputs", inputs).code == 0
    said = run("check", other, "--against", original, "--inputs", inputs, *ORT)
    assert f"with {frozen} = 0.625" in said.finding("inaccurate")["cause"]
