"""`doctor optimize` on ONNX and OpenVINO files: the choice, the gate, the inputs, and faults."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import doctor as library

ORT = ("--backend", "onnxruntime")


def truth(path, **feeds):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)


def test_the_smallest_result_is_what_it_claims_to_be(run, mlp, data, out, normal, snr, tmp_path):
    said = run("optimize", mlp, "-o", out, "--inputs", data(), "--goal", "size", "--report", tmp_path / "r.html")
    chosen, x = said["chosen"], normal(64, 256)
    assert (chosen["dtype"], chosen["artifact"]) == ("int8", str(out))
    assert chosen["size_bytes"] == sum(path.stat().st_size for path in out.glob("model.*")) < 0.3 * mlp.stat().st_size
    assert chosen["size_bytes"] < 1.03 * min(path["size_bytes"] for path in said["paths"] if path["status"] == "ok")
    outputs = library.load(out)(x=x)
    assert list(outputs) == ["y", "a"]
    assert min(map(snr, truth(mlp, x=x), outputs.values())) == pytest.approx(chosen["snr_db"], abs=1)
    verified = {path["id"]: path["verified_calls"] for path in said["paths"] if path["status"] == "ok"}
    assert (verified["nncf/cpu/int8"], verified["openvino/cpu/int8#weights"]) == (20, 40)
    assert f"Verified on {verified[chosen['id']]} calls" in said["notes"][0]
    assert "few-inputs" not in said.blamed
    assert all(path["reason"] for path in said["paths"] if path["id"] != chosen["id"])

    np.savez(tmp_path / "in.npz", x=x)
    without_us = "import sys, runpy; sys.modules.update(doctor=None, probes=None); sys.argv = sys.argv[1:]; "
    without_us += "runpy.run_path(sys.argv[0], run_name='__main__')"
    moved = out.rename(tmp_path / "moved")
    command = [sys.executable, "-c", without_us, moved / "run.py", "in.npz", "got.npz"]
    subprocess.run(command, cwd=tmp_path, check=True, env={"OPENVINO_TELEMETRY_OPTOUT": "1", "HOME": str(tmp_path)})
    assert np.array_equal(np.load(tmp_path / "got.npz")["y"], outputs["y"])


def test_without_inputs_no_activation_is_quantized(run, mlp, out):
    said = run("optimize", mlp, "-o", out, "--goal", "size")
    assert said["chosen"]["id"].endswith("/cpu/int8#weights")
    assert said.statuses["nncf/cpu/int8"] == said.statuses["onnxruntime/cpu/int8#dynamic"] == "skipped"
    assert "made-up" in said["notes"][0]
    assert "few-inputs" in said.blamed


def test_copies_of_one_input_are_too_few_to_split(run, mlp, data, out, normal):
    x = normal(4, 256)
    said = run("optimize", mlp, "-o", out, "--inputs", data(20, lambda: {"x": x}), *ORT)
    assert said.statuses["onnxruntime/cpu/int8#dynamic"] == "skipped"
    assert "only 1 input" in next(one["title"] for one in said["findings"] if one["id"] == "few-inputs")


def test_the_original_is_kept_if_nothing_passes(run, mlp, data, out, normal):
    said = run("optimize", mlp, "-o", out, "--inputs", data(), "--fidelity", "90", *ORT)
    assert (said.code, said["chosen"]["id"], said["chosen"]["speedup"]) == (0, "onnxruntime/cpu/float32", 1)
    assert "is kept" in said["verdict"]
    assert said.statuses["onnxruntime/cpu/int8#dynamic"] == "wrong"
    assert (out / "model.onnx").read_bytes() == mlp.read_bytes()
    assert sorted(path.name for path in mlp.parent.iterdir()) == ["data", "model.onnx", out.name]


def test_a_dry_run_names_the_cells_and_writes_nothing(run, mlp, out):
    said = run("optimize", mlp, "-o", out, "--dry-run", *ORT)
    paths = {path["id"]: path for path in said["paths"]}
    assert (said.code, said["chosen"], out.exists()) == (0, None, False)
    assert paths["onnxruntime/cpu/float32"]["planned"]
    half = next(cell for cell in said["cells"] if cell["id"] == "onnxruntime/cpu/float16/matmul")
    assert (half["id"] in paths["onnxruntime/cpu/float16"]["reason"]) == (half["status"] != "ok")


def test_a_faulty_model_is_repaired_first(run, model, normal, out, snr):
    weight, x = normal(2, 1, 3, 3, dtype="float64"), normal(3, 1, 5, 5, dtype="float64")
    path = model("m (double[n, 1, 5, 5] x) => (double[n, 2, 3, 3] y) { y = Conv(x, w) }", w=weight)
    said = run("optimize", path, "-o", out, *ORT)
    windows = np.lib.stride_tricks.sliding_window_view(x[:, 0], (3, 3), (1, 2))
    assert snr(np.einsum("nijab,mab->nmij", windows, weight[:, 0]), library.load(out)(x=x)["y"]) > 100
    assert said["repairs"][0]["nodes"] == ["y"]


def test_float16_is_safe_where_the_cpu_would_hide_an_overflow(run, model, normal, out):
    text = """m (float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, w)  b = Mul(a, big)  c = Mul(b, big)  d = Div(c, big)  y = Div(d, big) }"""
    said = run("optimize", model(text, w=normal(64, 64), big=np.float32(999)), "-o", out, *ORT, "--dtype", "fp16")
    kept = next(repair["nodes"] for repair in said["repairs"] if repair["summary"].startswith("Kept"))
    assert "c" in kept


@pytest.mark.parametrize(
    ("body", "finding"),
    [("y = my.own.Warp(x)", "custom-op"), ("n = Neg(x) a = Abs(x) s = Sub(n, a) y = Sqrt(s)", "not-finite")],
)
def test_what_cannot_work_leaves_no_output(run, model, out, body, finding):
    said = run("optimize", model(f"m (float[8] x) => (float[8] y) {{ {body} }}"), "-o", out)
    assert (said.code, said["chosen"], out.exists()) == (1, None, False)
    assert finding in said.blamed
    assert [path.name for path in out.parent.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(("line", "status"), [("os.abort()", "crashed"), ("time.sleep(99)", "timeout")])
def test_a_candidate_that_dies_or_hangs_costs_only_itself(doctor, in_workers, mlp, data, out, line, status):
    hook = f"""
        import time, onnxruntime
        real = onnxruntime.InferenceSession.__init__
        def start(self, model, *arguments, **options):
            if isinstance(model, str) and b"MatMulInteger" in open(model, "rb").read():
                {line}
            real(self, model, *arguments, **options)
        onnxruntime.InferenceSession.__init__ = start
    """
    done = doctor("optimize", mlp, "-o", out, "--inputs", data(), *ORT, "--timeout", 8, "--json", env=in_workers(hook))
    statuses = {path["id"]: path["status"] for path in done.json["paths"]}
    assert (statuses["onnxruntime/cpu/int8#dynamic"], statuses["onnxruntime/cpu/float32"]) == (status, "ok")
    assert (done.code, statuses[done.json["chosen"]["id"]]) == (0, "ok")
    assert "onnxruntime/cpu/float32" in done.err


def test_a_result_that_fails_from_its_folder_is_no_success(doctor, in_workers, mlp, out):
    hook = """
        import runpy
        real = runpy.run_path
        def spoilt(path):
            model = real(path)["load"]()
            return {"load": lambda: lambda **feeds: {name: 2 * values for name, values in model(**feeds).items()}}
        runpy.run_path = spoilt
    """
    done = doctor("optimize", mlp, "-o", out, *ORT, env=in_workers(hook))
    assert (done.code, out.exists()) == (1, False)
    assert "from its folder" in done.out


def test_a_device_that_is_not_here_is_refused(run, mlp, out):
    said = run("optimize", mlp, "-o", out, *ORT, "--device", "qnn")
    assert (said.code, out.exists()) == (1, False)
    assert "qnn" in said["verdict"]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"z": np.zeros((4, 256), "float32")}, "x float32 [batch, 256]"),
        ({"x": np.zeros((4, 7), "float32")}, "[batch, 256]"),
        ({"x": np.zeros((4, 256), "int64")}, "float32"),
        ({"x": np.full((4, 256), np.nan, "float32")}, "NaN"),
    ],
)
def test_a_bad_input_is_named_before_the_work(refused, mlp, data, out, bad, words):
    np.savez(data() / "31.npz", **bad)
    message = refused("optimize", mlp, "-o", out, "--inputs", out.parent / "data")
    assert "31.npz" in message
    assert words in message


def test_an_input_on_which_the_model_fails_is_named(refused, model, data, normal, out):
    path = model("m (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    np.savez(data(9, lambda: {"a": normal(4), "b": normal(4)}) / "03.npz", a=normal(4), b=normal(5))
    assert "03.npz" in refused("optimize", path, "-o", out, "--inputs", out.parent / "data", *ORT)


def test_an_input_that_became_a_constant_is_not_taken(run, model, normal, out):
    text = "m (float[4] x, float[4] b, int64[4] k) => (float[4] y) { f = Cast<to=1>(k) y = Sum(x, b, f) }"
    run("optimize", model(text, b=normal(4)), "-o", out, "--backend", "openvino", "--dtype", "fp32")
    with pytest.raises(TypeError, match="takes x, k"):
        library.load(out)(x=normal(4), k=[1] * 4, b=normal(4))
    with pytest.raises(TypeError, match="does not hold"):
        library.load(out)(x=normal(4), k=[1.5] * 4)


def test_flags_that_make_no_sense(refused, mlp, out):
    assert "strict" in refused("optimize", mlp, "-o", out, "--fidelity", "high")
    out.mkdir()
    assert "belongs to the result" in refused("optimize", mlp, "-o", out, "--report", out / "manifest.json")
    assert "coreml" in refused("optimize", mlp, "-o", out, "--bits", 4, *ORT)
    assert "no output 'z'" in refused("optimize", mlp, "-o", out, "--logits", "z", *ORT)


def test_the_output_folder_loses_nothing(run, refused, mlp, out):
    assert "overwrite the input" in refused("optimize", mlp, "-o", mlp.parent)
    assert "it is a file" in refused("optimize", mlp, "-o", mlp)
    out.mkdir()
    (out / "thesis.txt").write_text("mine")
    assert "thesis.txt" in refused("optimize", mlp, "-o", out)
    (out / "thesis.txt").unlink()
    run("optimize", mlp, "-o", out, *ORT)
    assert "overwrite the input" in refused("optimize", out / "model.onnx", "-o", out)
    (out / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert run("optimize", mlp, "-o", out, "--backend", "openvino", "--dtype", "int8", "--fidelity", 200).code == 1
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before
    run("optimize", mlp, "-o", out, "--backend", "openvino", "--dtype", "fp32")
    assert sorted(path.name for path in out.iterdir()) == [
        "manifest.json",
        "model.bin",
        "model.xml",
        "notes.txt",
        "run.py",
        "samples",
    ]
    again = run("optimize", out / "model.xml", "-o", out.parent / "new" / "deep", "--dtype", "fp32")
    assert again["chosen"]["id"] == "openvino/cpu/float32"


def test_load_says_what_is_wrong_with_a_folder(run, mlp, out):
    with pytest.raises(library.UsageError, match="no such folder"):
        library.load(out)
    run("optimize", mlp, "-o", out, *ORT)
    with pytest.raises(TypeError, match="takes x, and got z"):
        library.load(out)(z=1)
    manifest = json.loads((out / "manifest.json").read_text())
    (out / "manifest.json").write_bytes(json.dumps(manifest, indent=1).replace("\n", "\r\n").encode("utf-16"))
    assert library.load(out)(x=np.ones((1, 256)))["y"].shape == (1, 256)
    (out / "model.onnx").unlink()
    with pytest.raises(library.UsageError, match=r"lacks model\.onnx"):
        library.load(out)
    (out / "manifest.json").write_text(json.dumps({**manifest, "model": "../model.onnx"}))
    with pytest.raises(library.UsageError, match="outside"):
        library.load(out)


def test_int8_weights_leave_the_activations_in_float_on_made_up_inputs(run, model, normal, tmp_path):
    path = model("g (float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=normal(256, 256))
    run("optimize", path, "--backend", "openvino", "--device", "cpu", "--dtype", "int8", "-o", tmp_path / "out")
    config = json.loads((tmp_path / "out" / "manifest.json").read_text())["settings"]["config"]
    assert config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] == "0"


def test_a_folder_proves_itself_elsewhere_without_the_users_inputs(run, model, npz, normal, tmp_path):
    weight, x, out = normal(8, 8), normal(4, 8), tmp_path / "out"
    text = "g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }"
    command = "optimize", model(text, w=weight), "--inputs", npz(x=x), "-o", out, "--backend", "onnxruntime"

    def has_users_rows():
        return any(np.isin(np.load(file)["x"], x).any() for file in out.glob("samples/*.inputs.npz"))

    run(*command, "--dtype", "float32", "--keep-inputs")
    assert has_users_rows()
    run(*command, "--dtype", "float32")
    assert not has_users_rows()
    assert run("check", out)["chosen"]["snr_db"] > 100
    model(text, name="out/model.onnx", w=weight * np.float32(1.03))
    said = run("check", out)
    assert (said.code, said["paths"][0]["status"]) == (1, "wrong")
