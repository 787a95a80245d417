"""Metrics, ``--max-drop`` and ``--metric``, and the inputs of a plain ONNX file."""

import json

import numpy as np
import pytest
from PIL import Image

import doctor as library

ORT = ("--backend", "onnxruntime")
CLASSIFIER = "m (float[N, 2] x) => (float[N, 2] y) { y = Add(x, bias) }"
DETECTOR = """m (float[1, 80] x) => (float[K, 4] boxes, float[K] scores) {
    flat = Reshape(x, all)
    sure = Greater(flat, least)
    boxes = Compress<axis = 0>(corners, sure)
    scores = Compress<axis = 0>(flat, sure)
}"""


@pytest.fixture
def judged(model, run, npz):
    """Against a classifier that is right on all 200 rows. On ``flips`` of them, a bias changes the class."""

    def command(flips, *arguments, labels=None):
        truth = np.arange(200) % 2
        margins = np.where((np.arange(200) < 2 * flips) & (truth == 0), 0.1, 2)
        x = np.stack([(1 - truth) * margins, truth * margins], axis=1).astype("float32")
        original = model(CLASSIFIER, name="original.onnx", bias=np.zeros(2, "float32"))
        lossy = "m (float[N, 2] x) => (float[N, 2] y) { h = Cast<to = 10>(x)\n s = Add(h, bias)\n y = Cast<to = 1>(s) }"
        inputs = npz(x=x, labels=truth if labels is None else labels)
        return command.run(
            "check",
            model(lossy, bias=np.array([0, 0.5], "float16")),
            "--against",
            original,
            "--inputs",
            inputs,
            *ORT,
            *arguments,
        )

    command.run = run
    return command


def test_the_metric_stands_in_for_the_db(judged):
    by_db, by_metric = judged(4), judged(4, "--max-drop", "5%")
    assert (by_db.code, by_metric.code) == (1, 0), by_metric["paths"][0]["reason"]
    assert by_metric["chosen"]["metrics"] == by_db["paths"][0]["metrics"]
    accuracy = by_metric["chosen"]["metrics"]["accuracy"]
    assert (accuracy["original"], accuracy["result"]) == (1, 0.98)
    assert accuracy["drop_error"] == pytest.approx((0.02 * 0.98 / 200) ** 0.5, rel=0.2)
    assert by_metric["chosen"]["metrics"]["changed_predictions"] == {"result": 0.02}
    assert by_metric["verdict"].startswith("model.onnx has accuracy 1.000 → 0.980 ±0.0")


@pytest.mark.parametrize(("limit", "reason"), [("0.01", "worse by 0.020, over 0.01"), ("0.021", "within its error")])
def test_a_drop_over_the_limit_or_near_it_fails(judged, limit, reason):
    said = judged(4, "--max-drop", limit)
    assert said.code == 1
    assert reason in said["paths"][0]["reason"]


def test_labels_that_the_original_gets_wrong_hide_no_drop(judged):
    said = judged(40, "--max-drop", "0.05", labels=1 - np.arange(200) % 2)
    assert said.code == 1
    assert "changed predictions is worse by 0.200" in said["paths"][0]["reason"]
    assert any("shuffled labels" in note for note in said["notes"])


def test_the_users_own_metric(judged, refused, tmp_path):
    (tmp_path / "own.py").write_text(
        "def recall(y_true, y_pred): return (y_pred.argmax(1) == 0)[y_true == 0].mean()\n"
        "def distance(ours, theirs): return abs(ours - theirs[:, None]).mean()\n"
        "def shift(predictions, originals): return abs(predictions - originals).max()\n"
        "shift.greater_is_better = False\n"
        "def broken(predictions): return predictions['x']\n"
        "def words(predictions): return 'good'\n"
    )
    said = judged(4, "--metric", f"{tmp_path}/own.py:recall", "--max-drop", "0.035")
    assert (said.code, *said["paths"][0]["metrics"]) == (1, "recall", "accuracy", "changed_predictions")
    assert said["paths"][0]["metrics"]["recall"]["result"] == 0.96
    assert [judged(4, "--metric", f"{tmp_path}/own.py:shift", "--max-drop", limit).code for limit in (0.4, 0.6)] == [
        1,
        0,
    ]
    judged.run = refused
    assert "IndexError" in judged(4, "--metric", f"{tmp_path}/own.py:broken")
    assert "must return a number" in judged(4, "--metric", f"{tmp_path}/own.py:words")
    assert "no function 'absent'" in judged(4, "--metric", f"{tmp_path}/own.py:absent")


def test_a_gate_with_nothing_to_measure_is_refused(model, refused, npz, tmp_path):
    path, flags = model(CLASSIFIER, bias=np.zeros(2, "float32")), ("-o", tmp_path / "out", *ORT, "--max-drop")
    assert "--inputs" in refused("optimize", path, *flags, "0.01")
    assert "--task or --metric" in refused(
        "optimize", path, "--inputs", npz(x=np.eye(2, dtype="float32")), *flags, "0.01"
    )
    assert "such as 0.01" in refused("optimize", path, *flags, "small")


def test_69_boxes_for_71(model, run, npz):
    corners = (np.arange(80)[:, None] * 20 + [0, 0, 10, 10]).astype("float32")
    paths = [
        model(DETECTOR, name=f"{least}.onnx", all=[-1], least=np.float32(least), corners=corners)
        for least in (0.6, 0.62)
    ]
    inputs = npz(x=np.array([[0.9] * 69 + [0.61] * 2 + [0.1] * 9], "float32"))
    arguments = "check", paths[1], "--against", paths[0], "--inputs", inputs, *ORT
    assert run(*arguments)["paths"][0]["metrics"] == {"matched_boxes": {"result": pytest.approx(138 / 140, abs=1e-5)}}
    assert [run(*arguments, *gate).code for gate in ((), ("--max-drop", "0.01"), ("--max-drop", "0.02"))] == [1, 1, 0]


@pytest.mark.parametrize("shape", ["N, 3, 8, 8", "1, 8, 8, 3"])
def test_a_plain_file_takes_pictures_with_a_stated_preprocessing(model, run, tmp_path, shape):
    axes = "2, 3" if shape.startswith("N") else "1, 2"
    path = model(f"m (float[{shape}] x) => (float[N, 3] y) {{ y = ReduceMean<axes = [{axes}], keepdims = 0>(x) }}")
    for channel, name in enumerate(["a red", "b green", "c blue"]):
        (tmp_path / "in" / name).mkdir(parents=True)
        for level in range(200, 206):
            Image.new("RGB", (20, 12), tuple(level * (at == channel) for at in range(3))).save(
                tmp_path / "in" / name / f"{level}.png"
            )
    arguments = "optimize", path, "--inputs", tmp_path / "in", "-o", tmp_path / "out", *ORT, "--dtype", "float32"
    said, white = run(*arguments), Image.new("RGB", (9, 9), "white")
    assert said["chosen"]["metrics"]["accuracy"]["original"] == 1
    assert any("mean=0.485,0.456,0.406" in note for note in said["notes"])
    assert np.allclose(library.load(tmp_path / "out").predict([white]), [[2.2489, 2.4286, 2.64]], atol=1e-3)
    assert library.load(tmp_path / "out").labels == ["a red", "b green", "c blue"]
    assert (
        run(*arguments, "--preprocess", "scale=1 mean=5 channels=bgr")["chosen"]["metrics"]["accuracy"]["result"] < 0.4
    )
    assert np.allclose(library.load(tmp_path / "out").predict([white]), 250)


def test_files_that_are_no_pictures(model, refused, run, tmp_path):
    path = model("m (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Relu(x) }")
    (tmp_path / "in").mkdir()
    Image.new("RGB", (9, 9), "red").save(tmp_path / "in" / "good.png")
    (tmp_path / "in" / "bad.jpg").write_text("not found")
    arguments = "check", path, "--inputs", tmp_path / "in", *ORT
    assert any("bad.jpg is not a picture" in note for note in run(*arguments)["notes"])
    (tmp_path / "in" / "bad.jpg").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "bad.jpg: it is a Git LFS pointer" in refused(*arguments)
    assert "mean takes 1 or 3" in refused(*arguments, "--preprocess", "mean=1,2")


def test_a_stack_of_items_in_an_npy_file_and_a_snippet_that_runs(model, run, tmp_path, normal):
    np.save(tmp_path / "x.npy", normal(40, 2))
    path = model(CLASSIFIER, bias=np.ones(2, "float32"))
    said = run(
        "optimize",
        path,
        "--inputs",
        tmp_path / "x.npy",
        "--samples",
        20,
        "-o",
        tmp_path / "out",
        *ORT,
        "--dtype",
        "fp32",
    )
    assert said["chosen"]["verified_calls"] == 20
    exec(said["chosen"]["code"], names := {})
    assert names["outputs"]["y"].tolist() == [[2, 2]]
    assert "processing" not in json.loads((tmp_path / "out" / "manifest.json").read_text())
    with pytest.raises(ValueError, match="cannot predict: it has no tokenizer or processor"):
        names["model"].predict(["a text"])


def test_a_model_that_gives_only_texts_has_no_task(model, check, npz):
    path = model("m (string[N, 1] x) => (string[N, 1] y) { y = Identity(x) }")
    assert check(path, "--inputs", npz(x=np.array([["a"], ["b"]])))["chosen"]["metrics"] == {}


@pytest.mark.parametrize(
    ("labels", "note"),
    [
        (np.where(np.arange(200) >= 184, np.arange(200) % 2, -1), "Only 16 of the 200 inputs have a label"),
        (np.arange(200) % 2 + 1, "they go up to 2"),
    ],
)
def test_labels_that_are_few_or_do_not_fit_hide_no_drop(judged, labels, note):
    said = judged(40, "--max-drop", "0.05", "--task", "classification", labels=labels)
    assert "changed predictions is worse by 0.200" in said["paths"][0]["reason"]
    assert any(note in one for one in said["notes"])


def test_a_limit_that_so_few_inputs_cannot_show(judged):
    assert "200 items cannot show" in judged(0, "--max-drop", "0.001").finding("few-inputs")["title"]


def test_the_level_of_independent_logits_counts(model, run, npz, normal):
    text = CLASSIFIER.replace(" y", " logits")
    original, shifted = (model(text, name=f"{bias}.onnx", bias=np.full(2, bias, "float32")) for bias in (0, -8))
    arguments = "check", shifted, "--against", original, "--inputs", npz(x=normal(20, 2)), *ORT, "--task"
    with_softmax, independent = (
        run(*arguments, task)["paths"][0] for task in ("classification", "multi-label-classification")
    )
    assert with_softmax["snr_db"] > 60, with_softmax["reason"]
    assert (independent["status"], independent["snr_db"] < 0) == ("wrong", True)
