"""The atlas against real stacks, the advice drawn from it, and the script that writes it."""

import runpy
from pathlib import Path

import onnx.parser
import pytest

from doctor import report
from doctor.diagnosis import faults, releases
from matrix import atlas
from probes.api.faults import Fault
from probes.api.outcome import Cell, Status

CONV = Cell("torch", "cpu", "float16", "conv2d")


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "build_atlas.py"))


def test_it_covers_the_releases_of_the_script(script):
    shipped = atlas.shipped()
    measured = {(backend, version) for backend in shipped.backends for version in shipped.releases(backend)}
    assert measured == {release[:2] for release in script["RELEASES"]}
    assert all(shipped.machine[name] for name in ("system", "cpu"))


def test_only_verdicts_are_recorded_and_they_survive_the_file(script, tmp_path):
    def measured(*statuses):
        cells = [{"dtype": "float16", "op": op, "status": status} for op, status in zip(ops, statuses, strict=True)]
        return script["Measured"]({"source": "PyPI"}, script["cells_of"]({"cells": cells}))

    ops, path = ("conv2d", "gelu", "relu", "onnx_export"), tmp_path / "atlas.json"
    script["save"]({"torch": {"2.10.0": measured("ok", "timeout", "unavailable", "ok")}}, path)
    table = script["load"](path)
    table["torch"]["2.9.1"] = measured("unsupported", "ok", "error", "ok")
    script["save"](table, path)
    histories = [list(atlas.read(path).history(CONV._replace(op=op)).statuses.items()) for op in ops]
    assert histories == [[("2.9.1", "unsupported"), ("2.10.0", "ok")], [("2.9.1", "ok")], [], []]


def test_a_relapse_moves_the_release_to_upgrade_to():
    statuses = {"1": "unsupported", "2": "ok", "3": "wrong", "4": "emulated", "5": "ok"}
    assert atlas.History(statuses).since == "4"
    assert atlas.History({**statuses, "6": "crashed"}).since is None


def test_advice_never_names_an_older_release_or_another_device():
    since = atlas.shipped().history(CONV).since
    assert releases.advise([CONV], "2.0.1+cpu").release == since
    assert releases.advise([CONV], f"{since}+cpu") == releases.Advice()
    assert releases.advise([CONV._replace(device="cuda")], "2.0.1") == releases.Advice()


def test_an_old_stack_is_told_the_release_and_keeps_its_own_verdict(doctor, stack):
    cells = ("--backend", "torch", "--device", "cpu", "--dtype", "float16", "--op", "conv2d,cdist")
    result = doctor("matrix", *cells, "--python", stack("2023"), "--json")
    finding, since = result.findings["op-unsupported"], atlas.shipped().history(CONV).since
    assert f"float16 conv2d works on the CPU from torch {since}" in finding["fix"]
    assert "No release that was measured has float16 cdist" in finding["fix"]
    assert f'"torch>={since}"' in finding["command"]
    assert result.cells[CONV.id]["status"] == "unsupported"


def test_a_model_that_is_too_new_is_told_the_release(doctor, stack, tmp_path):
    text = '<ir_version: 10, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "new.onnx")
    result = doctor("check", tmp_path / "new.onnx", "--backend", "onnxruntime", "--python", stack("2023"), "--json")
    release = atlas.shipped().first_with("onnxruntime", "ir", 10)
    assert f"IR version 10 loads from ONNX Runtime {release}" in result.findings["version-too-new"]["fix"]


def test_a_model_s_missing_kernel_is_told_the_release():
    path = report.Path("torch", "cpu", "float16", Status.UNSUPPORTED, component="unet")
    (finding,) = faults.fold(
        [(Fault("no-kernel", op="aten.convolution", dtype="float16"), path)], report.Severity.ERROR
    )
    assert "float16 conv2d works on the CPU from torch" in finding.fix


def test_history(doctor):
    result = doctor("history", "torch/cpu/fp16/conv2d", "--json")
    rows = result.json["history"]
    assert [row["release"] for row in rows] == list(atlas.shipped().releases("torch"))
    assert (rows[0]["status"], rows[-1]["status"], result.code) == ("unsupported", "ok", 0)
    assert atlas.shipped().machine["cpu"] in " ".join(doctor("history", CONV.id).out.split())
    assert doctor("history", "torch/cuda/float16/conv2d").code == 1
    assert doctor("history", "conv2d").code == 2
