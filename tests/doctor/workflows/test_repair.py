"""`doctor repair`: the result is judged here by numpy, torch or ONNX's evaluator, and never by its own report."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator


def outputs(path, **feeds):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_all_faults_go_in_one_pass_and_healthy_nodes_stay(repair, model, normal, snr):
    text = """g (float16[1, 1, 6, 6] x, int64[2] m) => (float16[1, 1, 2, 2] y) <float[1, 1, 6, 6] h, float16[2] real> {
        h = Tanh(x)
        small = Resize<mode = "nearest", coordinate_transformation_mode = "asymmetric">(h, "", scales)
        real = Cast<to = 1>(m)
        masked = Mul(small, real)
        y = Add(masked, offset)
    }"""
    said, path = repair(model(text, opset=60, scales=np.float16([1, 1, 1 / 3, 1 / 3]), offset=np.float32(0.5)))
    x = normal(1, 1, 6, 6, dtype="float16")
    assert snr(np.tanh(x.astype("f8"))[..., ::3, ::3] * [1, 0] + 0.5, outputs(path, x=x, m=np.array([1, 0]))[0]) > 55
    assert {"h", "small", "real", "masked", "y"} <= {node.name for node in onnx.load(path).graph.node}
    assert {node for change in said["repairs"] for node in change["nodes"]} == {"h", "small", "real", "y"}


def test_a_constant_in_a_loop_and_a_fault_in_a_function(repair, model, snr):
    text = """g (float16[2] x) => (float16[2] y) {
        looped = Loop(thrice, "", x) <body = l (int64 i, bool on, float16[2] v) => (bool again, float16[2] next) {
            again = Identity(on)
            factor = Constant<value = float {1.5}>()
            next = Mul(v, factor) }>
        y = local.Shift(looped)
    }
    <domain: "local", opset_import: ["": 17]>
    Shift (u) => (moved) { one = Constant<value = float {1}>()  moved = Add(u, one) }"""
    _, path = repair(model(text, thrice=np.int64(3)))
    assert snr([4.375, 7.75], outputs(path, x=np.float16([1, 2]))[0]) > 55


def test_functions_stay_where_no_fault_is_in_them(repair, model):
    text = """g (bool[2] p) => (bool[2] y) { q = local.Flip(p)  y = Where(p, q, p) }
    <domain: "local", opset_import: ["": 17]> Flip (u) => (v) { v = Not(u) }"""
    _, path = repair(model(text))
    assert len(onnx.load(path).functions) == 1
    assert outputs(path, p=np.array([True, False]))[0].tolist() == [False, False]


def test_a_float_that_loses_precision_is_reported(repair, model, normal):
    said, _ = repair(
        model("g (double[1, 1, 3] x) => (double[1, 1, 2] y) { y = Conv(x, w) }", w=normal(1, 1, 2, dtype="f8"))
    )
    assert "loses precision" in said["repairs"][0]["summary"]


def test_an_integer_never_goes_through_a_float(repair, model):
    _, path = repair(
        model("g (int64[2, 2] x) => (int64[2, 2] y) { y = Gemm<transB = 1>(x, w) }", w=np.eye(2, dtype="i8"))
    )
    x = np.array([[2**60 + 1, -3], [5, 2**53 + 1]])
    assert outputs(path, x=x)[0].tolist() == x.tolist()


def test_a_new_op_is_spelled_out_for_an_old_runtime(repair, check, model, normal, snr, stack):
    source = model('g (float[8] x) => (float[8] y) { h = Gelu<approximate = "tanh">(x)  y = Neg(h) }', opset=21, ir=10)
    old = ("--python", stack("2023"))
    assert check(source, *old).blamed == {"version-too-new": set(), "op-too-new": {"h"}}
    _, path = repair(source, *old)
    assert check(path, *old).code == 0
    x = normal(8)
    assert snr(ReferenceEvaluator(str(source)).run(None, {"x": x})[0], outputs(path, x=x)[0]) > 100


def test_a_repair_for_openvino(repair, run, model):
    source = model(
        "g (float[1, 2, 4] x) => (float[1, 2, 4] y) { y = com.microsoft.BiasAdd(x, b, x) }", b=np.ones(4, "f4")
    )
    _, path = repair(source, "--backend", "openvino")
    assert run("check", path, "--backend", "openvino").code == 0


HAZARDS = {
    "overflow": (
        """g (float[4, 8] x) => (float[8, 4] y) {
            h = MatMul(x, w)  big = Mul(h, huge)  turned = Transpose(big)
            back = Div(turned, huge)  y = Tanh(back) }""",
        {"w": np.eye(8, dtype="f4") / 2, "huge": np.float32(2e5)},
        {"h", "y"},
    ),
    "mask": (
        """g (float[4, 8] x) => (float[4, 8] y) {
            h = MatMul(x, w)  bias = Mul(hidden, lowest)  masked = Add(h, bias)
            p = Softmax(masked)  y = MatMul(p, w) }""",
        {"w": np.eye(8, dtype="f4"), "hidden": np.float32(np.arange(8) > 5), "lowest": np.float32(-1e9)},
        {"h", "y"},
    ),
    "scale": (
        """g (float[1, 1, 6, 6] x) => (float[1, 1, a, b] y) { h = Tanh(x)  y = Resize(h, "", scales) }""",
        {"scales": np.float32([1, 1, 1 / 3, 1 / 3])},
        {"h", "y"},
    ),
    "tiny epsilon": (
        """g (float[4, 8] x) => (float[4, 8] y) {
            h = Mul(x, rows)  square = Mul(h, h)  mean = ReduceMean<axes = [1]>(square)  safe = Add(mean, epsilon)
            root = Sqrt(safe)  unit = Div(h, root)  y = Tanh(unit) }""",
        {"rows": np.float32([[1], [0], [1], [1]]), "epsilon": np.float32(1e-12)},
        {"y"},
    ),
    "large value out of a branch": (
        """g (float[4, 8] x) => (float[4, 8] y) {
            h = Tanh(x)
            big = If(yes) <then_branch = t () => (float[4, 8] up) { up = Mul(h, huge) },
                           else_branch = e () => (float[4, 8] same) { same = Identity(h) }>
            root = Mul(big, small)  y = Tanh(root) }""",
        {"yes": np.array(True), "huge": np.float32(1e6), "small": np.float32(1e-3)},
        {"h", "y"},
    ),
    "large angles": (
        "g (float[4, 8] x) => (float[4, 8] y) "
        "{ angle = Add(x, far)  wave = Sin(angle)  h = MatMul(wave, w)  y = Relu(h) }",
        {"far": np.float32(5000), "w": np.eye(8, dtype="f4")},
        {"h", "y"},
    ),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_float16_holds_in_true_float16_and_converts_what_it_can(repair, model, normal, snr, name):
    text, weights, halved = HAZARDS[name]
    source = model(text, **weights)
    _, path = repair(source, "--dtype", "float16")
    original = ReferenceEvaluator(str(source))
    x = normal(*(dim.dim_value for dim in onnx.load(source).graph.input[0].type.tensor_type.shape.dim))
    values = ReferenceEvaluator(path).run(None, {"x": x}, intermediate=True)
    assert snr(original.run(None, {"x": x})[0], values["y"]) > 40
    nodes = {node.name: node for node in onnx.load(path).graph.node}
    assert {values[nodes[node].output[0]].dtype.name for node in halved} == {"float16"}


def test_what_cannot_be_mended_writes_nothing_and_keeps_an_earlier_output(run, model, tmp_path):
    source = model("g (float[2] x) => (float[2] y) { y = vendor.Warp(x) }")
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    said = run("repair", source, "-o", tmp_path / "out.onnx")
    assert (said.code, said.blamed) == (1, {"custom-op": {"y"}})
    assert "library" in said["findings"][0]["fix"]
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "out.onnx"}
    assert (tmp_path / "out.onnx").read_bytes() == b"earlier"


def test_a_rewrite_that_is_wrong_is_caught(run, model, tmp_path, monkeypatch):
    from doctor.strategies.repair.passes import fused

    monkeypatch.setitem(fused.REWRITES, "BiasAdd", lambda b, x, bias, skip: [b.Add(x, bias)])
    source = model(
        "g (float[1, 2, 4] x) => (float[1, 2, 4] y) { y = com.microsoft.BiasAdd(x, b, x) }", b=np.ones(4, "f4")
    )
    said = run("repair", source, "-o", tmp_path / "out.onnx")
    assert (said.code, list(said.blamed)) == (1, ["inaccurate"])
    assert not (tmp_path / "out.onnx").exists()


def test_external_weights_travel_with_the_result_and_are_replaced_with_it(repair, refused, model, normal, tmp_path):
    source = model("g (double[1, 16, 9] x) => (double[1, 16, 1] y) { y = Conv(x, w) }", w=normal(16, 16, 9, dtype="f8"))
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="weights.bin")
    for _ in range(2):
        _, path = repair(source)
        assert len(list(tmp_path.glob("repaired.onnx*.data"))) == 1
    for taken in (source, tmp_path / "weights.bin"):
        assert "overwrite the input" in refused("repair", source, "-o", taken)
    (tmp_path / "weights.bin").unlink()
    assert outputs(path, x=normal(1, 16, 9, dtype="f8"))[0].shape == (1, 16, 1)


def test_positions_stay_exact_beyond_the_length_that_was_tried(repair, model, snr):
    text = """g (float[length] x) => (float[length] y) {
        size = Shape(x)  count = Squeeze(size)  places = Range(zero, count, one)  real = Cast<to = 1>(places)
        angle = Mul(real, rate)  wave = Sin(angle)  y = Add(x, wave) }"""
    _, path = repair(model(text, zero=0, one=1, rate=np.float32(0.7)), "--dtype", "float16")
    x = np.zeros(4000, np.float32)
    assert snr(np.sin(np.arange(4000) * 0.7), ReferenceEvaluator(path).run(None, {"x": x})[0]) > 40


@pytest.mark.parametrize("scales", ["Concat<axis = 0>(ones, thirds)", "Cast<to = 1>(both)"])
def test_rounded_scales_are_restored_however_they_are_assembled(check, repair, model, scales):
    """Through a Cast the model is valid, and quietly resizes 6 to 1."""
    text = f"""g (float16[1, 1, 6, 6] x) => (float16[1, 1, a, b] y) {{
        both = Concat<axis = 0>(ones, thirds)  scales = {scales}  y = Resize(x, "", scales) }}"""
    source = model(text, ones=np.float16([1, 1]), thirds=np.float16([1 / 3, 1 / 3]))
    assert list(check(source).blamed.values()) == [{"y"}]
    assert outputs(repair(source)[1], x=np.ones((1, 1, 6, 6), np.float16))[0].shape == (1, 1, 2, 2)


def test_constants_that_float16_cannot_hold_are_not_narrowed_to_harm(repair, model, snr):
    text = """g (float16[2] x) => (float16[2] y) {
        small = Div(x, huge)  safe = Add(small, epsilon)  unit = Div(small, safe)  y = Add(unit, small) }"""
    _, path = repair(model(text, huge=np.float32(1e5), epsilon=np.float32(1e-12)))
    assert snr([0, 1.5], ReferenceEvaluator(path).run(None, {"x": np.float16([0, 50000])})[0]) > 50


def test_bfloat16_and_uint64_without_kernels(repair, model):
    text = """g (float[2] x, uint64[2] n, bool[2] p) => (float[2] y, uint64[2] m) {
        narrow = Cast<to = 16>(x)  sum = Add(narrow, narrow)  y = Cast<to = 1>(sum)  m = Where(p, n, zero) }"""
    _, path = repair(model(text, zero=np.uint64(0)))
    y, m = outputs(path, x=np.float32([1, 2.5]), n=np.uint64([2**64 - 1, 5]), p=np.array([True, False]))
    assert (y.tolist(), m.tolist()) == ([2, 5], [2**64 - 1, 0])
