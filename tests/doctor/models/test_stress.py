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


@pytest.mark.parametrize(("frozen", "value"), [("overlap", 0.5), ("overlap", 0.9), ("least", 0.5), ("least", 0.001)])
def test_a_frozen_threshold_is_found_in_a_model_that_ranks(run, check, model, npz, frozen, value):
    text = """g (float[1, 40, 4] boxes, float[1, 1, 40] scores, float[1] overlap, float[1] least) => (int64[n, 3] y) {{
        y = NonMaxSuppression(boxes, scores, most, {})
    }}"""
    settings = {"overlap": np.float32([0.9]), "least": np.float32([0.1]), frozen: np.float32([value])}
    original = model(text.format("overlap, least"), name="original.onnx", most=np.int64([40]))
    other = model(text.format("overlap, least".replace(frozen, "fixed")), most=np.int64([40]), fixed=settings[frozen])
    random = np.random.default_rng(0)
    corners = 0.5 * random.random((1, 40, 2), np.float32)
    boxes = np.concatenate([corners, corners + 0.5], -1)
    inputs = npz(boxes=boxes, scores=random.random((1, 1, 40), np.float32), **settings)
    assert check(original, "--inputs", inputs).code == 0
    said = run("check", other, "--against", original, "--inputs", inputs, *ORT)
    assert f"with {frozen} = " in said.finding("inaccurate")["cause"]


def test_a_frozen_threshold_is_found_among_scores_so_dense_that_a_nudge_moves_some_across(run, model, npz):
    text = """g (float[2000000] x, float least) => (int64[1, n] y, int64[1] best) {{
        kept = Greater(x, {})  y = NonZero(kept)  best = ArgMax(x)
    }}"""
    half = np.array(0.5, np.float32)
    original, other = model(text.format("least"), name="original.onnx"), model(text.format("fixed"), fixed=half)
    scores = np.linspace(0, 1, 2_000_000, dtype=np.float32)
    said = run("check", other, "--against", original, "--inputs", npz(x=scores, least=half), *ORT)
    assert "with least = " in said.finding("inaccurate")["cause"]


def test_ties_that_a_changed_threshold_brings_may_fall_either_way(run, model, npz):
    text = """g (float[20] x, float least) => (int64[18] y) {{
        floored = Max(x, least)  {}
    }}"""
    first_wins = "best, y = TopK(floored, k)"
    last_wins = "turned = Gather(floored, backwards)  best, places = TopK(turned, k)  y = Gather(backwards, places)"
    original = model(text.format(first_wins), name="original.onnx", k=np.int64([18]))
    other = model(text.format(last_wins), k=np.int64([18]), backwards=np.arange(20)[::-1].copy())
    scores = np.random.default_rng(0).permutation(np.linspace(0.01, 1, 20, dtype=np.float32))
    inputs = npz(x=scores, least=np.array(0.001, np.float32))
    assert run("check", other, "--against", original, "--inputs", inputs, *ORT).code == 0
