"""Which path wins, what its figures mean, and what is said of those that lost."""

import json
import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import doctor as library

ORT = ("--backend", "onnxruntime", "--device", "cpu")
INT8, FLOAT = "onnxruntime/cpu/int8#dynamic", "onnxruntime/cpu/float32"
COSTS = """
    import time, onnxruntime
    Session = onnxruntime.InferenceSession
    start, run = Session.__init__, Session.run
    def started(self, model, *arguments, **options):
        start(self, model, *arguments, **options)
        self.cost = isinstance(model, str) and ({int8} if b"MatMulInteger" in open(model, "rb").read() else {float})
    def costly(self, *arguments):
        end = time.thread_time() + self.cost
        while time.thread_time() < end:
            pass
        return run(self, *arguments)
    Session.__init__, Session.run = started, costly
"""


@pytest.fixture
def with_costs(doctor, in_workers, mlp, data, out):
    """Each call of the two paths burns so many seconds of CPU first."""

    def command(**seconds):
        environment = in_workers(COSTS.format(**seconds))
        return doctor("optimize", mlp, "-o", out, "--inputs", data(), *ORT, "--json", env=environment)

    return command


@pytest.mark.parametrize(("int8", "float32", "winner"), [(0.005, 0.025, INT8), (0.025, 0.005, FLOAT)])
def test_the_cheaper_of_two_paths_wins(with_costs, int8, float32, winner):
    paths = {path["id"]: path for path in with_costs(int8=int8, float=float32).json["paths"]}
    assert (paths[INT8]["status"], paths[FLOAT]["status"]) == ("ok", "ok")
    assert "artifact" in paths[winner]


def test_a_busy_machine_is_noticed(with_costs):
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    try:
        done = with_costs(int8=0.005, float=0.025)
    finally:
        for process in others:
            process.kill()
            process.wait()
    assert "by CPU time" in done.findings["noisy-timing"]["title"]
    assert "as fast on one thread" in done.json["verdict"]
    assert (done.json["chosen"]["id"], "median_ms" in done.json["chosen"]) == (INT8, False)


def test_a_path_that_just_misses_names_the_flag_that_chooses_it(run, mlp, data, out):
    arguments = "optimize", mlp, "-o", out, "--inputs", data(), *ORT, "--goal", "size"
    usual = run(*arguments)
    smallest, most_db = usual["chosen"], max(one["snr_db"] or 0 for one in usual["paths"] if one["dtype"] == "int8")
    strict = run(*arguments, "--fidelity", most_db + 8)
    assert strict["chosen"]["size_bytes"] > smallest["size_bytes"]
    assert len({path["id"] for path in strict["paths"]}) == len(strict["paths"])
    missed = min((path for path in strict["paths"] if "passes_with" in path), key=lambda path: path["size_bytes"])
    admitted = run(*arguments, *missed["passes_with"][0].split())["chosen"]
    # A whole number of dB may also admit a smaller try that lies a fraction of a dB lower.
    assert admitted["dtype"] == "int8"
    assert admitted["size_bytes"] <= missed["size_bytes"] < strict["chosen"]["size_bytes"]


def test_a_spent_budget_keeps_the_best_so_far(run, mlp, data, out):
    said = run("optimize", mlp, "-o", out, "--inputs", data(), *ORT, "--budget", 0.001)
    assert (said["chosen"]["id"], said.statuses[INT8]) == (FLOAT, "skipped")
    assert "The search stopped at its budget of 0.001 s." in said["notes"]
    assert "the budget was spent before a better path was found" in said["verdict"]


def test_it_is_timed_at_the_size_that_is_served(run, mlp, data, out):
    said = run(
        "optimize",
        mlp,
        "-o",
        out,
        "--inputs",
        data(),
        "--shape",
        "x=96x256",
        "--backend",
        "openvino",
        "--dtype",
        "fp32",
    )
    assert any("one call (96x256)" in note for note in said["notes"])
    assert json.loads((out / "manifest.json").read_text())["settings"]["usual_shapes"] == {"x": [96, 256]}
    assert library.load(out)(x=np.ones((3, 256)))["y"].shape == (3, 256)
    assert said["chosen"]["peak_bytes"] is None or 1e7 < said["chosen"]["peak_bytes"] < 2e9


def test_a_result_takes_the_cores_of_the_machine_that_loads_it(run, mlp, out, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    run("optimize", mlp, "-o", out, *ORT, "--dtype", "fp32")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    asked, real = [], onnxruntime.InferenceSession

    def session(path, options, *arguments, **others):
        asked.append(options.intra_op_num_threads)
        return real(path, options, *arguments, **others)

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    library.load(out)
    assert asked == [3]


@pytest.mark.parametrize("rows_of_the_largest", [40, 4])
def test_it_says_if_the_winner_changes_with_size(doctor, in_workers, mlp, data, normal, out, rows_of_the_largest):
    """int8 costs by the row, and float32 by the call."""
    by_the_row = COSTS.replace("+ self.cost", "+ (self.cost < 0.01 and len(arguments[1]['x']) or 1) * self.cost")
    rows = iter([1, *[4] * 37, rows_of_the_largest, 4])
    inputs = data(make=lambda: {"x": normal(next(rows), 256)})
    environment = in_workers(by_the_row.format(int8=0.002, float=0.018))
    done = doctor("optimize", mlp, "-o", out, "--inputs", inputs, *ORT, "--json", env=environment)
    assert done.json["chosen"]["id"] == INT8
    if "noisy-timing" in done.findings:
        pytest.skip("other sizes are not timed on a busy machine")
    assert "No other path is clearly faster at 1x256." in done.json["notes"]
    if rows_of_the_largest == 4:
        assert "winner-changes" not in done.findings
    else:
        assert done.findings["winner-changes"]["title"].startswith("At 40x256, onnxruntime/cpu/")
        assert done.findings["winner-changes"]["command"] == "--shape x=40x256"
        assert "slower than the original" in done.findings["winner-changes"]["cause"]
