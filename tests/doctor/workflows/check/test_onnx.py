"""`doctor check` on ONNX models: exactly the right nodes are blamed, each for the right reason."""

import os

import numpy as np
import onnx
import pytest

HEALTHY = "g (float[batch, 4] x) => (float[batch, 3] y) { h = MatMul(x, w) y = Relu(h) }"


def test_a_healthy_model_gets_a_path_its_cells_and_code_that_loads_it(run, model, normal):
    said = run("check", model(HEALTHY, w=normal(4, 3)))
    assert (said.code, said["findings"]) == (0, [])
    assert said.statuses["onnxruntime/cpu/float32"] == said.statuses["openvino/cpu/float32"] == "ok"
    assert said.statuses["torch/cpu/float32"] == "skipped"
    assert {"onnxruntime/cpu/float32/matmul", "openvino/cpu/float32/relu"} <= {cell["id"] for cell in said["cells"]}
    assert "made-up" in said["notes"][0]
    for path in said["paths"]:
        if path["dtype"] == "float32" and path["status"] == "ok":
            names = {}
            exec(path["code"], names)
            assert "session" in names or "model" in names


def test_faults_that_hide_each_other_are_all_named(check, model, normal):
    path = model(
        """g (float[1, 2, 4, 4] x, float[1, 3, 2, 3, 4] qkv) => (float[1, 2, 2, 2] y, float[1, 3, 8] z) {
            plugin = vendor.Warp(x)
            wide = Cast<to = 11>(plugin)
            conv = Conv(wide, w)
            back = Cast<to = 1>(conv)
            mixed = Add(back, half)
            y = Tanh(mixed)
            packed = com.microsoft.MultiHeadAttention<num_heads = 2>(qkv)
            z = Relu(packed)
        }""",
        opset=60,
        w=normal(2, 2, 3, 3, dtype="float64"),
        half=np.float16(1),
    )
    said = check(path)
    assert said.code == 1
    assert said.blamed == {
        "version-too-new": set(),
        "custom-op": {"plugin"},
        "no-kernel": {"conv"},
        "invalid-types": {"mixed"},
        "other-provider-op": {"packed"},
    }


def test_culprits_inside_branches_loops_scans_and_functions(check, model):
    said = check(
        model(
            """g (bool[3] p, bool go) => (bool[3] a, bool[3] b, bool[3] c, bool[3] d) {
                a = If(go) <
                    then_branch = t () => (bool[3] taken) { taken = Not(p) },
                    else_branch = e () => (bool[3] untaken) { untaken = Where(p, p, p) }>
                b = Loop(twice, go, p) <body = l (int64 i, bool on, bool[3] v) => (bool again, bool[3] looped) {
                    again = Identity(on)
                    looped = Where(v, p, v) }>
                c = Scan(p) <num_scan_inputs = 1, body = s (bool item) => (bool scanned) {
                    scanned = Where(item, item, item) }>
                d = local.Pick(p)
            }
            <domain: "local", opset_import: ["": 17]>
            Pick (u) => (called) { fine = Not(u) called = Where(u, fine, u) }""",
            twice=np.int64(2),
        )
    )
    assert said.blamed == {"no-kernel": {"untaken", "looped", "scanned", "called"}}


def test_a_cast_left_behind_is_blamed_and_its_readers_are_not(check, model):
    text = """g (float16[4] x, int64[4] m) => (float16[4] y) <float16[4] real, float16[4] flipped> {
        real = Cast<to = 1>(m)  flipped = Neg(real)  y = Mul(x, flipped) }"""
    assert check(model(text)).blamed == {"invalid-types": {"real"}}


def test_a_stale_annotation_blames_only_its_node(check, model):
    text = "g (float16[4] x) => (float16[4] y) <float[4] h> { h = Tanh(x)  y = Mul(x, h) }"
    assert check(model(text)).blamed == {"invalid-types": {"h"}}


def test_every_frozen_size_is_named_and_a_pinned_shape_passes(check, model):
    path = model(
        "g (float[batch, 6] x) => (float[batch, 6] y) { a = Reshape(x, split) b = Relu(a) y = Reshape(b, joined) }",
        split=[1, 2, 3],
        joined=[1, 6],
    )
    said = check(path)
    assert (said.code, said.blamed) == (1, {"frozen-size": {"a", "y"}})
    assert check(path, "--shape", "x=1x6").code == 0


def test_made_up_ids_stay_within_their_table(check, model, normal):
    path = model("g (int64[b, s] input_ids) => (float[b, s, 4] y) { y = Gather(table, input_ids) }", table=normal(3, 4))
    assert check(path).code == 0


def test_an_op_that_the_converter_lacks_blocks_only_that_backend(run, model):
    said = run("check", model("g (float[3, 3] x) => (float y) { h = Tanh(x) det = Det(h) y = Abs(det) }"))
    assert (said.code, said.blamed) == (0, {"converter-lacks-op": {"det"}})
    assert said["chosen"]["backend"] == "onnxruntime"


def test_a_path_with_other_results_is_wrong(run, model):
    """OpenVINO's ONNX reader ignores antialias."""
    text = """g (float[1, 1, 16, 16] x) => (float[1, 1, 4, 4] y) {
        y = Resize<mode = "linear", antialias = 1>(x, "", "", sizes) }"""
    said = run("check", model(text, opset=18, sizes=[1, 1, 4, 4]), "--backend", "openvino", "--dtype", "fp32")
    assert (said.code, said.statuses) == (1, {"openvino/cpu/float32": "wrong"})


def external(path, location="weights.bin"):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=location, size_threshold=0)
    return path.parent / location


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 5)], ids=["missing", "cut off"])
def test_lost_weights_exit_1_and_name_their_readers(check, model, normal, harm):
    path = model(HEALTHY, w=normal(4, 3))
    harm(external(path))
    said = check(path)
    assert (said.code, said.blamed) == (1, {"missing-weights": {"h"}})
    assert "weights.bin" in said["findings"][0]["cause"]


def test_the_hub_caches_links_are_followed(check, repair, model, normal, tmp_path):
    path = model(
        "g (double[1, 1, 3, 3] x) => (double[1, 1, 2, 2] y) { y = Conv(x, w) }", w=normal(1, 1, 2, 2, dtype="f8")
    )
    data = external(path)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot").mkdir()
    for file, blob in ((path, "1a"), (data, "2b")):
        file.rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / file.name).symlink_to(f"../blobs/{blob}")
    linked = tmp_path / "snapshot" / path.name
    assert check(linked).blamed == {"no-kernel": {"y"}}
    repair(linked)


@pytest.mark.parametrize("location", ["../secret.bin", "/etc/hostname", "link.bin"])
def test_weights_outside_the_models_folder_are_refused(refused, model, normal, tmp_path, location):
    proto = onnx.load(model(HEALTHY, w=normal(4, 3)))
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location)
    proto.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "in").mkdir()
    (tmp_path / "secret.bin").write_bytes(bytes(48))
    (tmp_path / "in" / "link.bin").symlink_to("../secret.bin")
    (tmp_path / "in" / "m.onnx").write_bytes(proto.SerializeToString())
    assert "outside the model's folder" in refused("check", tmp_path / "in" / "m.onnx")


def test_float16_hazards_come_from_float32_ranges(check, model, npz):
    path = model(
        "g (float[2, 4] x) => (float[2, 1] y) "
        "{ square = Mul(x, x) mean = ReduceMean<axes = [1]>(square) y = Sqrt(mean) }"
    )
    said = check(path, "--dtype", "fp16", "--inputs", npz(x=np.full((2, 4), 300, np.float32)))
    assert (said.code, said.blamed) == (1, {"float16-overflow": {"square", "mean"}})
    small = check(path, "--dtype", "fp16", "--inputs", npz(x=np.full((2, 4), 3, np.float32)))
    assert (small.code, small.blamed) == (0, {})


def test_overflow_that_the_cpu_hides_in_a_float16_model_is_a_warning(check, model, npz):
    path = model("g (float16[4] x) => (float16[4] y) { square = Pow(x, two) y = Sqrt(square) }", two=np.float16(2))
    assert check(path, "--inputs", npz(x=np.full(4, 300, np.float16))).blamed == {"float16-overflow": {"square"}}


@pytest.mark.parametrize("backend", ["onnxruntime", "nncf"])
def test_int8_is_built_and_measured_when_asked_for(run, model, normal, backend):
    path = model("g (float[8, 64] x) => (float[8, 32] y) { y = MatMul(x, w) }", w=normal(64, 32))
    said = run("check", path, "--backend", backend, "--dtype", "int8")
    assert said.code == 0
    assert 20 < said["chosen"]["snr_db"] < 60


def test_a_device_that_is_absent_exits_1(run, model, normal):
    said = run("check", model(HEALTHY, w=normal(4, 3)), "--backend", "onnxruntime", "--device", "rknpu")
    assert (said.code, said["chosen"]) == (1, None)


def test_a_node_that_kills_the_runtime_is_named_on_a_stack_without_onnx(check, model, stack):
    path = model("g (float16[4] x) => (float16[4] y) { h = Neg(x) y = Relu(h) }")
    old = ("--python", stack("py38"))
    assert check(path, *old).blamed == {"crash": {"y"}}


def test_nodes_after_one_that_spoils_the_process_are_not_blamed(doctor, model, spoilt_by_softmax):
    path = model("g (float[4] x) => (float[4] y) { a = Neg(x)  b = Softmax(a)  c = Abs(b)  y = Relu(c) }")
    arguments = ("--backend=onnxruntime", "--device=cpu", "--dtype=float32", "--json")
    result = doctor("check", str(path), *arguments, env=spoilt_by_softmax("raise failure"))
    assert [node for finding in result.json["findings"] for node in finding["nodes"]] == ["b"]


def test_nodes_on_the_cpu_beside_a_gpu_are_listed():
    """The profile stands in for a GPU."""
    from probes.api.trials import Placement
    from probes.backends.onnxruntime import CPU
    from probes.backends.onnxruntime.library import placement_of
    from probes.backends.onnxruntime.sessions import Kernel

    on_gpu = Kernel("conv", "Conv", "CUDAExecutionProvider", frozenset({"float"}))
    moved = Kernel("det", "Det", CPU, frozenset({"float"}))
    sizes = Kernel("size", "Gather", CPU, frozenset({"int64"}))
    assert placement_of([on_gpu, moved, sizes], "cuda", "float32") == Placement(runs_as=None, on_cpu=["det"])
    assert placement_of([moved, sizes], "cuda", "float32").runs_as == "cpu"


def test_an_openvino_file(run, model, normal, tmp_path):
    import openvino

    openvino.save_model(openvino.Core().read_model(model(HEALTHY, w=normal(4, 3))), tmp_path / "m.xml")
    assert run("check", tmp_path / "m.xml")["chosen"]["backend"] == "openvino"
    (tmp_path / "m.bin").unlink()
    said = run("check", tmp_path / "m.xml")
    assert (said.code, list(said.blamed)) == (1, ["missing-weights"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x08\x08\x3a\xff\x01\x0a", "cut off"),
    ],
)
def test_a_file_that_is_no_model_exits_2(refused, tmp_path, content, cause):
    (tmp_path / "my modèle.ONNX").write_bytes(content)
    message = refused("check", tmp_path / "my modèle.ONNX")
    assert cause in message
    assert "my modèle.ONNX" in message


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"xs": np.ones((1, 4), "f4")}, "Did you mean 'x'?"),
        ({"x": np.ones((1, 5), "f4")}, "float32 [batch, 4]"),
        ({"x": np.ones((1, 4), "i8")}, "is int64"),
        ({"x": np.array([{}], object)}, "pickles"),
    ],
)
def test_inputs_that_do_not_fit_exit_2(refused, model, normal, npz, arrays, cause):
    message = refused("check", model(HEALTHY, w=normal(4, 3)), "--inputs", npz(**arrays))
    assert cause in message
    assert "inputs.npz" in message


def test_inputs_from_a_folder_and_from_a_function(check, model, normal, npz, tmp_path):
    path = model(HEALTHY, w=normal(4, 3))
    npz("a.npz", x=normal(1, 4))
    npz("b.npz", x=normal(3, 4))
    assert "2 calls" in check(path, "--inputs", tmp_path)["notes"][0]
    (tmp_path / "data.py").write_text("import numpy\ndef rows():\n    return [numpy.ones((n, 4)) for n in (1, 2, 5)]\n")
    assert "3 calls" in check(path, "--inputs", f"{tmp_path}/data.py:rows")["notes"][0]


def test_limits_are_refused_by_name(refused, model):
    assert "4 GB" in refused("check", model("g (float[100000, 100000] x) => (float[] y) { y = Relu(x) }"))
    head = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    doubling = "".join(f"{head} F{n} (a) => (c) {{ b = local.F{n + 1}(a) c = local.F{n + 1}(b) }}\n" for n in range(25))
    assert "1,000,000" in refused("check", model(f"g (float x) => (float y) {{ y = local.F0(x) }}\n{doubling}"))
    endless = f"{head} F0 (a) => (b) {{ b = local.F0(a) }}"
    assert "64" in refused("check", model(f"g (float x) => (float y) {{ y = local.F0(x) }}\n{endless}"))


def test_a_longest_sequence_is_no_frozen_size(check, model, normal, npz):
    text = """g (float[length, 4] x) => (float[length, 4] y) {
        end = Shape<end = 1>(x)  places = Slice(table, start, end)  y = Add(x, places) }"""
    assert check(model(text, table=normal(64, 4), start=[0]), "--inputs", npz(x=normal(40, 4))).code == 0


def test_made_up_flags_take_both_branches(check, model):
    text = """g (float[batch, 4] x, bool flag) => (float[batch, 4] y) {
        y = If(flag) <then_branch = t () => (float[a, 4] same) { same = Relu(x) },
                      else_branch = e () => (float[b, 4] frozen) { frozen = Reshape(x, one_row) }> }"""
    assert check(model(text, one_row=[1, 4])).blamed == {"frozen-size": {"frozen"}}


def test_xml_that_is_no_network_exits_2(refused, tmp_path):
    (tmp_path / "m.xml").write_text("<net>")
    assert "not an OpenVINO model" in refused("check", tmp_path / "m.xml")


def test_a_wrong_weight_shape_is_not_a_frozen_size(check, model, normal):
    said = check(
        model(
            "g (float[n, 8] x) => (float[n, 4] y) { h = MatMul(x, a)  y = MatMul(h, b) }",
            a=normal(8, 6),
            b=normal(5, 4),
        )
    )
    assert said.blamed == {"shape-mismatch": {"y"}}


def test_a_decoder_whose_mask_covers_its_cache_is_healthy(check, model):
    text = """g (float[batch, tokens, 4] x, float[batch, past, 4] past_key, float[batch, total] attention_mask)
        => (float[batch, tokens, total] y) {
        keys = Concat<axis = 1>(past_key, x)  turned = Transpose<perm = [0, 2, 1]>(keys)
        scores = MatMul(x, turned)  mask = Unsqueeze(attention_mask, one)  y = Mul(scores, mask)
    }"""
    said = check(model(text, one=np.array([1])), "--dtype", "float32")
    assert (said.code, said["findings"]) == (0, [])


def test_inputs_that_are_all_nan_prove_nothing(refused, model, npz):
    path = model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    assert "NaN throughout" in refused("check", path, "--inputs", npz(x=np.full(3, np.nan, "float32")))


def test_an_output_that_is_a_list_of_maps_is_compared(check, model):
    text = """g (float[n, 2] x) => (seq(map(int64, float)) y) {
        p = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(p)
    }"""
    said = check(model(text), "--dtype", "float32")
    assert (said.code, said["findings"]) == (0, [])


def test_an_optional_input_is_given(check, model):
    text = """g (float[n] x, optional(float[n]) more) => (float[n] y, bool has) {
        y = Neg(x)  has = OptionalHasElement(more)
    }"""
    assert check(model(text, opset=18), "--dtype", "float32").code == 0


def test_a_float16_model_that_overflows_fails_whatever_this_cpu_hides(check, model, npz):
    text = "g (float16[n] x) => (float16[n] y) { square = Mul(x, x)  y = Sqrt(square) }"
    said = check(model(text), "--inputs", npz(x=np.full(4, 300, "float16")))
    assert said.code == 1
    assert "square" in said.blamed["float16-overflow"]


def test_an_overflow_in_an_openvino_file_is_named(run, model, normal, tmp_path):
    import openvino

    path = model("g (float[n, 8] x) => (float[n, 8] y) { p = MatMul(x, w)  y = Tanh(p) }", w=1e5 * normal(8, 8))
    openvino.save_model(openvino.Core().read_model(path), tmp_path / "model.xml", compress_to_fp16=False)
    said = run("check", tmp_path / "model.xml", "--backend", "openvino", "--device", "cpu", "--dtype", "float16")
    assert (said.code, said.blamed["float16-overflow"]) == (1, {"p"})


def test_a_picture_too_small_for_its_pools_raises_no_alarm(run, model, normal, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # on one thread, OpenVINO answers an empty picture with an empty batch
    text = """g (float[n, 3, height, width] x) => (float[n, 4, 1, 1] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w)  p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
        y = GlobalAveragePool(p)
    }"""
    said = run("check", model(text, w=normal(4, 3, 3, 3)), "--backend", "openvino", "--dtype", "float32")
    assert (said.code, said["findings"]) == (0, [])


def test_int4_is_built_when_it_is_asked_for(check, model, normal):
    said = check(model("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=normal(64, 64)), "--dtype=int4")
    assert [(path["dtype"], 15 < path["snr_db"] < 30) for path in said["paths"]] == [("int4", True)]
