"""``doctor diff``."""

import json

import pytest


@pytest.fixture
def diff(doctor, tmp_path):
    """Takes the two reports' cells as ``{id: "status runs_as"}``."""

    def run(old, new):
        for name, cells in (("old.json", old), ("new.json", new)):
            rows = [dict(zip(("id", "status", "runs_as"), (key, *cells[key].split()), strict=False)) for key in cells]
            (tmp_path / name).write_text(json.dumps({"schema": 1, "cells": rows}))
        return doctor("diff", "old.json", "new.json", "--json", cwd=tmp_path)

    return run


@pytest.mark.parametrize(
    ("old", "new", "kind", "code"),
    [
        ("ok", "emulated float32", "worse", 1),
        ("emulated float32", "emulated cpu", "worse", 1),
        ("emulated float32", "unverified", "worse", 1),
        ("unverified", "unavailable", "worse", 1),
        ("unsupported", "crashed", "changed", 0),
        ("wrong", "ok", "better", 0),
    ],
)
def test_ranking(diff, old, new, kind, code):
    result = diff({"a": old, "b": "ok"}, {"a": new, "b": "ok"})
    assert ([change["kind"] for change in result.json["changes"]], result.code) == ([kind], code)


def test_a_cell_that_was_left_out_did_not_pass(diff):
    assert diff({"a": "ok", "b": "ok"}, {"b": "ok"}).code == 1
    assert diff({"a": "unsupported", "b": "ok"}, {"b": "ok", "c": "wrong"}).code == 0


def test_a_real_downgrade(doctor, stack, tmp_path):
    cells = ("matrix", "--backend", "onnxruntime", "--device", "cpu", "--op", "relu", "--dtype", "float*")
    doctor(*cells, "--report", "new.json", cwd=tmp_path)
    # As Windows PowerShell saves what `>` redirects.
    (tmp_path / "old.json").write_text(doctor(*cells, "--python", stack("py38"), "--json").out, encoding="utf-16")
    result = doctor("diff", "new.json", "old.json", "--report", "d.md", "--report", "d.xml", cwd=tmp_path)
    assert result.code == 1
    assert "onnxruntime/cpu/float16/relu: emulated -> crashed" in result.out
    assert "-> 1.14.1" in result.out
    assert "| 1.14.1 |" in (tmp_path / "d.md").read_text(encoding="utf-8")
    assert '<failure message="emulated -&gt; crashed' in (tmp_path / "d.xml").read_text(encoding="utf-8")
    assert doctor("diff", "old.json", "new.json", cwd=tmp_path).code == 0


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "it is empty"),
        ('{"schema": 1, "cel', "not JSON"),
        ("[]", 'no "schema"'),
        ('{"schema": 2, "cells": []}', "schema 2"),
        ('{"schema": 1}', "no cells"),
        ('{"schema": 1, "cells": [{"id": "a", "status": "fine"}]}', "cell 1"),
        ('{"schema": 1, "cells": [], "environment": {"packages": 3}}', "environment is damaged"),
        (None, "cannot read"),
    ],
)
def test_a_baseline_that_is_not_ours(doctor, tmp_path, text, said):
    if text is not None:
        (tmp_path / "old.json").write_text(text)
    result = doctor("diff", "old.json", "old.json", cwd=tmp_path)
    assert (result.code, len(result.err.splitlines())) == (2, 1)
    assert said in result.err


def test_a_report_never_overwrites_an_input(doctor, tmp_path):
    (tmp_path / "old.json").write_text('{"schema": 1, "cells": []}')
    assert doctor("diff", "old.json", "old.json", "--report", "old.json", cwd=tmp_path).code == 2
    assert json.loads((tmp_path / "old.json").read_text()) == {"schema": 1, "cells": []}


@pytest.fixture
def path_diff(run, tmp_path):
    """Takes the figures of the one path in each report."""

    def compare(old, new, command="check"):
        for name, figures, release in (("old.json", old, "1.0"), ("new.json", new, "2.0")):
            path = {"id": "onnxruntime/cpu/int8", "backend": "onnxruntime", "status": "ok", **figures}
            environment = {"cpu": figures.get("cpu"), "packages": {"onnxruntime": release, "openvino": release}}
            report = {"command": command, "cells": [], "paths": [path], "chosen": path, "environment": environment}
            (tmp_path / name).write_text(json.dumps({"schema": 1, **report}))
        return run("diff", tmp_path / "old.json", tmp_path / "new.json")

    return compare


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ({}, {"status": "unsupported"}, 1),
        ({"snr_db": 31}, {"snr_db": 22}, 1),
        ({"snr_db": 300}, {"snr_db": 110}, 0),
        ({"metrics": {"accuracy": {"result": 0.9}}}, {"metrics": {"accuracy": {"result": 0.85}}}, 1),
        ({"metrics": {"word_error_rate": {"result": 0.9}}}, {"metrics": {"word_error_rate": {"result": 0.85}}}, 0),
        ({"size_bytes": 1000}, {"size_bytes": 1500}, 1),
        ({"speedup": 3}, {"speedup": 1.2}, 1),
        ({"milliseconds": 2}, {"milliseconds": 80}, 1),
        ({"milliseconds": 2}, {"milliseconds": 80, "cpu": "another"}, 0),
        ({"milliseconds": 0.01}, {"milliseconds": 0.05}, 0),
    ],
)
def test_a_path_and_its_figures(path_diff, old, new, code):
    said = path_diff(old, new)
    assert said.code == code
    assert [change["versions"] for change in said["changes"] if change["kind"] == "worse"] == [
        {"onnxruntime": {"old": "1.0", "new": "2.0"}}
    ][:code]


def test_optimize_may_choose_another_path(path_diff):
    assert path_diff({"speedup": 2}, {"id": "openvino/cpu/int8", "speedup": 2}, "optimize").code == 0
    assert path_diff({"speedup": 2}, {"id": "openvino/cpu/int8", "speedup": 0.9}, "optimize").code == 1


def test_reports_with_nothing_in_common_do_not_pass(diff):
    assert "nothing in common" in diff({"a": "unsupported"}, {"b": "ok"}).json["verdict"]
    assert diff({}, {}).code == 1


def test_a_model_that_no_longer_loads(check, model, run, tmp_path):
    for name, op in (("old.json", "Relu"), ("new.json", "com.example.Nothing")):
        check(model(f"g (float[2] x) => (float[2] y) {{ y = {op}(x) }}"), "--report", tmp_path / name)
    said = run("diff", tmp_path / "old.json", tmp_path / "new.json")
    assert (said.code, said["verdict"].startswith("1 model and 1 path got worse")) == (1, True)
