"""What a release offered keeps working, and what users stored with it still opens. See ``stored/``."""

import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import doctor as library
from doctor import reports
from doctor.cli.parser import COMMANDS
from doctor.reports import stored

RELEASES = sorted((Path(__file__).parent / "stored").iterdir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def parameters(name):
    """Each with whether it can be given by position, and its default."""
    public = getattr(library, name)
    listed = inspect.signature(public).parameters.values() if inspect.isfunction(public) else ()
    return [[one.name, one.kind.name, None if one.default is one.empty else repr(one.default)] for one in listed]


def fields(value, prefix=""):
    """``paths.id``, and so on. The names of packages and backends are data, and no fields."""
    if isinstance(value, list):
        return {name for item in value for name in fields(item, prefix)}
    if not isinstance(value, dict) or prefix.endswith(("packages.", "backends.", "versions.", "dtypes.")):
        return set()
    return {name for key, part in value.items() for name in (prefix + key, *fields(part, f"{prefix}{key}."))}


@pytest.fixture(scope="module")
def documents(doctor, tmp_path_factory):
    """What each command prints today."""
    oldest, folder = RELEASES[0], tmp_path_factory.mktemp("documents")
    model = oldest / "optimized" / "model.onnx"
    one = ("--backend", "onnxruntime", "--device", "cpu")
    commands = {
        "doctor": ("--op=add,nhwc_conv", *one),
        "matrix": ("matrix", *one, "--op", "add,nhwc_conv"),
        "check": ("check", model, *one),
        "repair": ("repair", model, "-o", folder / "repaired.onnx"),
        "optimize": ("optimize", model, "-o", folder / "optimized", *one),
        "run": ("run", "--fix", folder / "program.py"),
        "explain": ("explain", "-"),
        "history": ("history", "torch/cpu/float16/conv2d"),
        "diff": ("diff", oldest / "report.json", oldest / "report.json"),
        "list": ("list", "--op", "add"),
    }
    log = "RuntimeError: \"slow_conv2d_cpu\" not implemented for 'Half'"
    (folder / "program.py").write_text("import torch; torch.ones(1, requires_grad=True).numpy()")
    return {name: doctor(first, "--json", *rest, stdin=log).json for name, (first, *rest) in commands.items()}


@each_release
def test_the_calls_and_flags(release):
    promised = json.loads((release / "surface.json").read_text())
    for name, old in promised["calls"].items():
        new = parameters(name)
        positional = [one for one in old if one[1] != "KEYWORD_ONLY"]
        assert new[: len(positional)] == positional, name
        assert all(one in new for one in old), name
        assert all(one in old or one[2] is not None for one in new), f"{name} has a new argument with no default"
    for name, members in promised["members"].items():
        assert set(members) <= {
            *dir(getattr(library, name)),
            *getattr(getattr(library, name), "__dataclass_fields__", ()),
        }
    for command, flags in promised["flags"].items():
        assert set(flags) <= set(COMMANDS[command].arguments), command


def test_all_that_is_public_is_pinned():
    promised = json.loads((RELEASES[-1] / "surface.json").read_text())
    assert set(promised["calls"]) == set(library.__all__)
    assert promised["flags"] == {name: list(command.arguments) for name, command in COMMANDS.items()}


@each_release
def test_the_json_fields(release, documents):
    promised = json.loads((release / "surface.json").read_text())["json"]
    for command, names in promised.items():
        assert set(names) - fields(documents[command]) == set(), command


@each_release
def test_a_stored_report_opens_whole(release, doctor, tmp_path):
    document = stored.load(str(release / "report.json"))
    assert document == json.loads((release / "report.json").read_text())
    for extension in reports.FORMATS:
        reports.save(document, str(tmp_path / f"again{extension}"))
        assert "nhwc_conv" in (tmp_path / f"again{extension}").read_text(encoding="utf-8")
    doctor("matrix", "--backend", "onnxruntime", "--op", "add", "--report", tmp_path / "new.json")
    changes = doctor("diff", release / "report.json", tmp_path / "new.json", "--json").json["changes"]
    assert "onnxruntime/cpu/float32/nhwc_conv" in [change["id"] for change in changes]


@each_release
def test_a_stored_folder_runs(release, doctor, tmp_path):
    folder = shutil.copytree(release / "optimized", tmp_path / "old")
    x = np.linspace(-1, 1, 6, dtype="float32").reshape(3, 2)
    expected = np.maximum(x @ [[1, -2], [3, 4]], 0)
    assert np.allclose(library.load(folder)(x=x)["y"], expected)
    np.savez(tmp_path / "in.npz", x=x)
    subprocess.run([sys.executable, folder / "run.py", "in.npz", "out.npz"], cwd=tmp_path, check=True)
    assert np.allclose(np.load(tmp_path / "out.npz")["y"], expected)
    assert doctor("check", folder).code == 0
    assert doctor("optimize", release / "optimized" / "model.onnx", "-o", folder, "--backend", "onnxruntime").code == 0


@pytest.mark.parametrize(
    "stored_folder", sorted(RELEASES[0].parent.glob("*/predicting")), ids=lambda one: one.parent.name
)
def test_a_stored_folder_predicts(stored_folder, doctor, tmp_path):
    model = library.load(stored_folder)
    assert [model.labels[scores.argmax()] for scores in model.predict(["very good", "bad"])] == ["positive", "negative"]
    (tmp_path / "texts.txt").write_text("good\nnot so bad\n")
    assert doctor("check", stored_folder, "--inputs", tmp_path / "texts.txt").code == 0


@pytest.mark.parametrize(
    "stored_folder", sorted(RELEASES[0].parent.glob("*/generating")), ids=lambda one: one.parent.name
)
def test_a_stored_folder_generates(stored_folder, doctor):
    texts = json.loads((stored_folder.parent / "generated.json").read_text(encoding="utf-8"))
    assert library.load(stored_folder).generate(list(texts), 12) == list(texts.values())
    assert "generated a few tokens" in doctor("check", stored_folder).out


@pytest.mark.parametrize("project", sorted(RELEASES[0].parent.glob("*/project")), ids=lambda one: one.parent.name)
def test_a_stored_baseline_holds(project, doctor):
    report = doctor("check", "--json", cwd=project).json
    assert (report["ok"], report["models"][0]["drift_db"] > 100, report["paths"][0]["slowdown"] > 0) == (True,) * 3


@each_release
def test_a_stored_report_stands_for_its_machine(release, doctor):
    result = doctor("matrix", "--for", release / "report.json", "--op", "add", "--dtype", "float32", "--json")
    cell = result.cells["onnxruntime/cpu/float32/add"]
    assert (cell["status"], cell["basis"]) == ("unverified", "reported")


@pytest.mark.parametrize("folder", sorted(RELEASES[0].parent.glob("*/for_machine")), ids=lambda one: one.parent.name)
def test_a_folder_that_was_made_for_another_machine_is_proven_there(folder, doctor):
    (path,) = doctor("check", folder, "--json").json["paths"]
    assert (path["status"], path["basis"]) == ("ok", "ran")
