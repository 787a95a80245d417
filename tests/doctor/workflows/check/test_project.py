"""A team's models in ``pyproject.toml``, against their baselines."""

import json
import shutil

import numpy as np
import pytest

ORT = "onnxruntime/cpu/float32"
CONFIG = f"""
[tool.optdoctor.models.ranker]
model = "model.onnx"
inputs = "x.npz"
require = ["{ORT}"]
baseline = "baselines/ranker"
"""
RANKER = "g (float[n, 128] x) => (float[n, 128] y) {{ h = MatMul(x, w) {} }}"


class Project:
    def __init__(self, folder, model, normal):
        self.folder, self._model, self.weight = folder, model, normal(128, 128) / 11
        self.configure(CONFIG)
        self.save()
        np.savez(folder / "x.npz", x=normal(64, 128))

    def configure(self, text, encoding="utf-8"):
        (self.folder / "pyproject.toml").write_text(text, encoding=encoding)

    def save(self, end="y = Tanh(h)", weight=None, **more):
        self._model(RANKER.format(end), w=self.weight if weight is None else weight, **more)


@pytest.fixture
def project(tmp_path, model, normal, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, model, normal)


@pytest.fixture
def recorded(project, run):
    assert run("check", "--record").code == 0
    return project


def test_an_unchanged_model_passes_from_any_folder(recorded, run, monkeypatch):
    assert sum(file.stat().st_size for file in recorded.folder.glob("baselines/ranker/*")) < 100_000
    recorded.configure(CONFIG.replace("\n", "\r\n"), "utf-8-sig")
    monkeypatch.chdir("baselines")
    said = run("check")
    assert (said.code, said["models"][0]["drift_db"], said.statuses) == (0, 300, {f"ranker:{ORT}": "ok"})
    assert said["paths"][0]["slowdown"] <= 2


def test_a_model_that_breaks(recorded, run):
    before = {file: file.read_bytes() for file in recorded.folder.glob("baselines/ranker/*")}
    recorded.save("y = com.example.Nothing(h)")
    said = run("check")
    assert (said.code, said.finding("required-path-fails")["evidence"]) == (1, [ORT])
    assert "y" in set().union(*said.blamed.values())
    (recorded.folder / "model.onnx").write_bytes((recorded.folder / "model.onnx").read_bytes()[:100])
    assert "model.onnx" in run("check").finding("model-fails")["cause"]
    assert "nothing was recorded" in run("check", "--record")["verdict"]
    assert before == {file: file.read_bytes() for file in recorded.folder.glob("baselines/ranker/*")}


def test_a_model_that_drifts(recorded, run):
    recorded.save(weight=recorded.weight * np.float32(1.03))
    said = run("check")
    assert (said.code, list(said.blamed)) == (1, ["outputs-drift"])
    assert said.finding("outputs-drift")["command"] == "doctor check ranker --record"
    for fidelity, code in (("strict", 1), ("loose", 0)):
        recorded.configure(f'{CONFIG}fidelity = "{fidelity}"')
        assert run("check").code == code
    recorded.save(weight=recorded.weight[::-1])
    assert run("check").code == 1
    (recorded.folder / "baselines/ranker/notes.txt").write_text("ours")
    assert run("check", "ranker", "--record").code == run("check", "ranker").code == 0
    assert len(list(recorded.folder.glob("baselines/ranker/*"))) == 3


def test_only_the_randomness_of_the_baseline_is_excused(recorded, run):
    noisy = "noise = RandomNormalLike<scale={}>(h) t = Tanh(h) y = Add(t, noise)"
    recorded.save(noisy.format(0.1))
    assert "draws random numbers" in run("check").finding("outputs-drift")["cause"]
    run("check", "--record")
    assert "as far as its randomness shows" in run("check")["verdict"]
    recorded.save(noisy.format(2.0))
    assert run("check").code == 1


def test_a_model_that_slows(recorded, run, tmp_path):
    run("check", "--report", tmp_path / "old.json")
    steps = " ".join(f"h{step + 1} = MatMul(h{step or ''}, eye)" for step in range(80))
    recorded.save(f"{steps} y = Tanh(h80)", eye=np.eye(128, dtype="float32"))
    said = run("check", "--report", tmp_path / "new.json")
    assert (said.code, list(said.blamed)) == (1, ["model-slower"])
    assert [change["subject"] for change in run("diff", "old.json", "new.json")["changes"]] == ["model", "path"]
    recorded.configure(f"{CONFIG}max-slowdown = 5000")
    assert run("check").code == 0


def test_an_upgrade_that_loses_a_path(project, run, stack):
    """With no ``require``, the baseline's paths are the required ones."""
    project.configure(CONFIG.replace(f'require = ["{ORT}"]', ""))
    project.save("y = CumSum(h, axis)", axis=[1, 1])  # only old releases let a second axis pass
    assert run("check", "--record", "--python", stack("py38")).code == 0
    said = run("check")
    assert (said.code, said.finding("required-path-fails")["evidence"]) == (1, [ORT])
    assert "onnxruntime 1.14.1 ->" in said.finding("required-path-fails")["cause"]


def test_a_torch_model_and_a_result_folder(project, run, torch_model, tmp_path):
    torch_model("return self.linear(x)")
    run("optimize", "model.onnx", "-o", "fast", "--backend", "onnxruntime", "--device", "cpu", "--dtype", "float32")
    project.configure("""[tool.optdoctor.models]
        net = { model = "net.py:build", require = "torch/cpu/float32" }
        fast = { model = "fast", inputs = "x.npz" }""")
    assert run("check", "--record").code == 0
    torch_model("return self.linear(x)[:, :3]")
    said = run("check")
    assert (said["verdict"], [one["ok"] for one in said["models"]]) == ("2 models: net failed", [False, True])
    assert "has shape (2, 3, 8), and had (2, 6, 8)" in said.finding("outputs-drift")["cause"]


def test_a_stale_baseline_hides_no_other_model(recorded, doctor, normal):
    recorded.configure(f'{CONFIG}[tool.optdoctor.models.other]\nmodel = "model.onnx"\nrequire = "ort/cann/float32"')
    np.savez("x.npz", x=normal(64, 128))
    result = doctor("check", "--json", cwd=recorded.folder)
    assert (result.code, result.json["verdict"]) == (2, "2 models: ranker and other failed")
    assert "doctor check ranker --record" in result.err


def test_without_a_baseline_only_the_paths_are_checked(project, run):
    project.configure(CONFIG.replace('baseline = "baselines/ranker"', ""))
    assert "have no baseline" in run("check")["verdict"]
    project.configure(CONFIG.replace('baseline = "baselines/ranker"', "").replace("/cpu/", "/cann/"))
    assert run("check").code == 1


def test_a_baseline_that_cannot_be_used(recorded, refused, normal):
    def complaint():
        said = refused("check")
        assert "type: doctor check ranker --record" in said
        return said

    recorded.configure(CONFIG.replace(ORT, "openvino/cpu/float32"))
    assert "recorded without openvino/cpu/float32" in complaint()
    recorded.configure(CONFIG)
    np.savez("x.npz", x=normal(64, 128))
    assert "other inputs" in complaint()
    next(recorded.folder.glob("baselines/ranker/*.npz")).write_text("version https://git-lfs")
    assert "no whole outputs-" in complaint()
    (recorded.folder / "baselines/ranker/baseline.json").write_text(json.dumps({"kind": "optdoctor-baseline"}))
    assert "damaged" in complaint()
    shutil.rmtree("baselines")
    assert "does not exist" in complaint()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("require", "requires", "unknown key 'requires'. Did you mean 'require'?"),
        ("optdoctor.models", "optdoctor.model", "Did you mean 'models'?"),
        ("model.onnx", "modle.onnx", "Did you mean 'model.onnx'?"),
        ("x.npz", "data/x.npz", "no such file"),
        ("cpu/float32", "cpu/flaot32", "Did you mean 'float32'?"),
        ("onnxruntime/cpu/float32", "onnxruntime", "matches no path"),
        ('inputs = "x.npz"', 'max-slowdown = "2"', "takes max-slowdown as a number"),
        ('inputs = "x.npz"', 'fidelity = "best"', "strict, default, loose"),
        ('inputs = "x.npz"', 'shape = "z=2x2"', "has no input 'z'"),
        ('"x.npz"', "x.npz", "not valid TOML"),
        (CONFIG, "", "name a model, or list yours"),
    ],
)
def test_a_mistake_in_the_config(project, refused, old, new, said):
    project.configure(CONFIG.replace(old, new))
    assert said in refused("check", "--record")
