"""`doctor optimize --backend coreml` and `doctor check` of its folder."""

import json
import platform
import shutil

import numpy as np
import pytest

import doctor as library

pytestmark = pytest.mark.skipif(bool(platform.mac_ver()[0]), reason="these say what happens off macOS")
WEIGHTS = "model.mlpackage/Data/com.apple.CoreML/weights/weight.bin"


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.fixture(scope="module")
def four_bits(doctor, net, tmp_path_factory):
    model, out = net(), tmp_path_factory.mktemp("four") / "out"
    flags = ("--bits", 4, "--inputs", model.inputs, "--json", "--report", out.parent / "report.html")
    done = doctor("optimize", model.source, "-o", out, *flags, env={"PYTHONHASHSEED": 1})
    assert done.code == 0, done.err
    return model, out, done.json


def test_a_mixed_recipe_beats_the_uniform_palette_at_its_size_and_claims_what_it_has(
    four_bits, stored, with_weights, tmp_path
):
    import coremltools as ct
    import torch

    model, out, said = four_bits
    plain = ct.convert(
        torch.jit.trace(model.module, torch.zeros(model.shape)),
        inputs=[ct.TensorType(shape=model.shape)],
        minimum_deployment_target=ct.target.iOS18,
    )
    config = ct.optimize.coreml.OptimizationConfig(ct.optimize.coreml.OpPalettizerConfig("kmeans", 4))
    ct.optimize.coreml.palettize_weights(plain, config).save(str(tmp_path / "even.mlpackage"))
    weights = stored(out / "model.mlpackage")
    ours = with_weights(model.module, model.shape, weights)
    assert ours > with_weights(model.module, model.shape, stored(tmp_path / "even.mlpackage")) + 6
    assert abs(ours - said["chosen"]["snr_db"]) < 0.5
    assert (
        said["chosen"]["size_bytes"] == size_of(out / "model.mlpackage") < 1.03 * size_of(tmp_path / "even.mlpackage")
    )

    recipe = json.loads((out / "recipe.json").read_text())
    assert recipe["loud.weight"] > 4 > max(recipe["quiet.weight"], recipe["faint.weight"])
    assert sorted(len(np.unique(weight)) for weight in weights) == sorted(2**bits for bits in recipe.values())
    assert (
        said["chosen"]["bits"] == pytest.approx(np.mean(list(recipe.values())), abs=0.001)
        and said["chosen"]["bits"] <= 4
    )


def test_the_report_says_what_was_not_measured_and_has_both_curves(four_bits):
    _, out, said = four_bits
    chosen = said["chosen"]
    assert (chosen["status"], chosen["speedup"], said["goal"]["snr_db"]) == ("unverified", None, None)
    assert any("Not measured: Core ML's own arithmetic and speed" in note for note in said["notes"])
    mixed, even = ([one for one in chosen["recipes"] if one["kind"] == kind] for kind in ("mixed", "uniform"))
    assert [one["bits"] for one in even] == [2, 3, 4, 6, 8]
    assert all(one["snr_db"] >= other["snr_db"] for one, other in zip(mixed, even, strict=True))
    assert mixed[2]["size_bytes"] == pytest.approx(chosen["size_bytes"], rel=0.02)
    with pytest.raises(library.UsageError, match="only on macOS"):
        library.load(out)


def test_the_page_plots_size_against_fidelity(four_bits):
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium") or pytest.skip("no chromium")).new_page()
        page.goto((four_bits[1].parent / "report.html").as_uri())
        assert [page.locator(f".plot circle.{kind}").count() for kind in ("passed", "missed", "won")] == [5, 5, 1]
        heights = [
            float(page.locator(f".plot circle.{kind}").nth(2).get_attribute("cy")) for kind in ("passed", "missed")
        ]
        assert heights[0] < heights[1]


def test_a_budget_and_a_fidelity_that_exclude_each_other_write_nothing(run, net, tmp_path):
    model = net()
    said = run("optimize", model.source, "-o", tmp_path / "out", "--bits", 2, "--fidelity", 30)
    assert (said.code, said["chosen"], (tmp_path / "out").exists()) == (1, None, False)
    within, reaching = said["paths"][:2]
    assert within["bits"] <= 2 and within["snr_db"] < 30 <= reaching["snr_db"] and 2 < reaching["bits"] < 6
    assert "--bits" in next(one["fix"] for one in said["findings"] if one["id"] == "fidelity-out-of-reach")


def test_a_fidelity_alone_gives_the_smallest_recipe_with_folded_tied_and_transposed_weights(
    run, net, stored, with_weights, tmp_path
):
    import torch

    model = net("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.conv, self.norm = nn.Conv2d(4, 32, 3), nn.BatchNorm2d(32)
                self.norm.running_var.uniform_(0.1, 4)
                self.twin, self.copy = nn.Linear(32, 32), nn.Linear(32, 32)
                self.copy.weight.data = self.twin.weight.data.clone()
                self.turned = nn.Parameter(torch.randn(32, 48))
            def forward(self, x):
                x = self.norm(self.conv(x)).relu().mean((2, 3))
                return torch.addmm(torch.zeros(48), self.copy(self.twin(self.twin(x).tanh())), self.turned)
        model, shape = Net(), (8, 4, 8, 8)
    """)
    out = tmp_path / "out"
    flags = ("--backend", "coreml", "--fidelity", 25, "--target", "macOS13", "--inputs", model.inputs)
    said = run("optimize", model.source, "-o", out, *flags)
    chosen, net = said["chosen"], model.module
    assert chosen["snr_db"] >= 25 and chosen["target"] == "iOS16"
    assert all(one["size_bytes"] > 0.97 * chosen["size_bytes"] for one in chosen["recipes"] if one["snr_db"] > 25)
    assert {"conv.weight", "turned"} < set(chosen["recipe"]) and 3 not in chosen["recipe"].values()
    net.conv, net.norm = torch.nn.utils.fuse_conv_bn_eval(net.conv, net.norm), torch.nn.Identity()
    assert with_weights(net, model.shape, stored(out / "model.mlpackage")) == pytest.approx(chosen["snr_db"], abs=1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--bits", "0.5"), "1, 2, 3, 4, 6 or 8 bits"),
        (("--bits", "4", "--target", "iOS15"), "iOS16 (macOS13) has them"),
        (("--target", "macOS11"), "needs iOS15"),
        (("--target", "android"), "Known: iOS15"),
    ],
)
def test_what_no_model_could_meet_is_refused_before_it_is_loaded(refused, tmp_path, flags, words):
    (tmp_path / "net.py").write_text("raise SystemExit('loaded')")
    assert words in refused("optimize", f"{tmp_path}/net.py:build", "-o", tmp_path / "out", *flags)


def test_what_cannot_convert_is_named_with_its_module(run, net, tmp_path):
    model = net("""
        class Deep(nn.Module):
            def forward(self, x):
                return (x.reshape(-1, 2, 2, 2, 2, 2).tanh() * 2).flatten(1)
        model, shape = nn.Sequential(nn.Linear(32, 32), nn.Sequential(nn.ReLU(), Deep())), (2, 32)
    """)
    said = run("optimize", model.source, "-o", tmp_path / "out", "--bits", 4)
    assert (said.code, (tmp_path / "out").exists()) == (1, False)
    assert "1.1 (aten::tanh)" in said.blamed["conversion-fails"] and "rank 6" in said["findings"][0]["cause"]


def test_a_size_that_the_trace_froze_is_fixed_and_reported(run, net, tmp_path):
    model = net("""
        class Net(nn.Module):
            def forward(self, x):
                return x.sum(1) / len(x[0])
        model, shape = Net(), (2, 6, 1)
    """)
    said = run("optimize", model.source, "-o", tmp_path / "out", "--backend", "coreml")
    assert json.loads((tmp_path / "out/manifest.json").read_text())["inputs"][0]["dims"] == ["batch", 6, 1]
    assert any(note.startswith("The package fixes") for note in said["notes"])


def test_a_float16_overflow_takes_float32_also_under_a_budget(run, net, tmp_path):
    model = net("""
        model, shape = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16)), (2, 16)
        for layer in model[:2]:
            layer.weight.data *= 1000
    """)
    order = ("optimize", model.source, "-o", tmp_path / "out", "--backend", "coreml")
    for said in (run(*order), run(*order, "--bits", 6)):
        assert said["chosen"]["dtype"] == "float32" and said.statuses["coreml/cpu/float16"] == "wrong"
        assert said.blamed["float16-overflow"]


def test_a_fidelity_beyond_float16_takes_float32(run, net, tmp_path):
    model = net("\nmodel, shape = nn.Linear(16, 16), (2, 16)\n")
    said = run("optimize", model.source, "-o", tmp_path / "out", "--backend", "coreml", "--fidelity", 90)
    assert said["chosen"]["dtype"] == "float32" and said.statuses["coreml/cpu/float16"] == "wrong"


def test_check_replays_a_folder_and_sees_damage(four_bits, run, refused, tmp_path):
    out = shutil.copytree(four_bits[1], tmp_path / "copy")
    said = run("check", out)
    assert (said.code, said["chosen"]["status"]) == (0, "unverified")
    assert said["chosen"]["snr_db"] == four_bits[2]["chosen"]["samples_snr_db"]
    weights = (out / WEIGHTS).read_bytes()
    (out / WEIGHTS).write_bytes(weights[:1000] + bytes(500) + weights[1500:])
    said = run("check", out)
    assert (said.code, said["paths"][0]["status"]) == (1, "wrong")
    (out / "samples/0.outputs.npz").write_text("cut")
    assert "0.outputs.npz is damaged" in refused("check", out)
    (out / WEIGHTS).unlink()
    assert "weight.bin" in refused("check", out)


def test_a_mac_writes_the_same_weights_and_runs_them(four_bits, doctor, mac, tmp_path):
    model, elsewhere, _ = four_bits
    flags, env = ("--bits", 4, "--inputs", model.inputs, "--json"), {**mac(), "PYTHONHASHSEED": 2}
    chosen = doctor("optimize", model.source, "-o", tmp_path / "out", *flags, env=env).json["chosen"]
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (elsewhere / WEIGHTS).read_bytes()
    assert chosen["status"] == "ok" and chosen["speedup"] > 0


@pytest.mark.parametrize(("factor", "code", "status"), [(1, 0, "ok"), (1.5, 1, "wrong")])
def test_a_mac_checks_a_folder_from_elsewhere(four_bits, doctor, mac, factor, code, status):
    done = doctor("check", four_bits[1], "--json", env=mac(factor))
    assert (done.code, done.json["paths"][0]["status"]) == (code, status)


def test_a_mac_runs_the_package_that_check_converts(doctor, net, mac):
    done = doctor("check", net().source, "--backend", "coreml", "--dtype", "fp16", "--json", env=mac())
    assert done.json["chosen"]["status"] == "ok" and done.json["chosen"]["snr_db"] > 50


def test_check_runs_a_folder_of_another_backend_but_no_pickle_without_trust(run, refused, model, normal, tmp_path):
    file = model("g (float[N, 8] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    out = tmp_path / "out"
    assert run("optimize", file, "-o", out, "--backend", "onnxruntime", "--device", "cpu", "--dtype", "fp32").code == 0
    assert run("check", out)["chosen"]["id"] == "onnxruntime/cpu/float32"
    manifest = json.loads((out / "manifest.json").read_text())
    (out / manifest["model"]).write_bytes(b"\x08")
    assert run("check", out).code == 1
    (out / "manifest.json").write_text(json.dumps({**manifest, "runtime": "torch"}))
    assert "--trust" in refused("check", out)
