"""Seeded random graphs, reports and bytes."""

import json
import os
import random

import numpy as np
import onnxruntime
import pytest

from doctor import reports
from doctor.cli import main
from doctor.report import Finding, Path, Report
from doctor.reports import stored
from probes.api.outcome import STATUSES, Cell, Fallback, Outcome

#: How many times each property is tried. Raise it for a long hunt.
TRIES = int(os.environ.get("DOCTOR_TEST_TRIES", "8"))
ORT = ("--backend", "onnxruntime", "--device", "cpu")
HEALTHY = (
    "Add({a}, {b})",
    "Mul({a}, {b})",
    "Tanh({a})",
    "Relu({a})",
    "MatMul({a}, w)",
    "Softmax({a})",
    "Max({a}, {b})",
)
#: Each makes {y} with the node {y}f at fault, and has a twin that is sound.
FAULTS = (
    ("{y}f = com.microsoft.BiasAdd({a}, bias, {b}) {y} = Identity({y}f)", "{y}f = Add({a}, bias) {y} = Add({y}f, {b})"),
    (
        "{y}p = Less({a}, {b}) {y}q = Less({a}, bias) {y}f = Where({y}p, {y}q, {y}p) {y} = Cast<to=1>({y}f)",
        "{y}p = Less({a}, {b}) {y}q = Less({a}, bias) {y}f = And({y}p, {y}q) {y} = Cast<to=1>({y}f)",
    ),
    ("{y}p = Cast<to=11>({a}) {y}f = Conv({y}p, kernel64) {y} = Cast<to=1>({y}f)", "{y} = Conv({a}, kernel)"),
    ("{y}f = Mul({a}, half) {y} = Identity({y}f)", "{y} = Mul({a}, full)"),
)


@pytest.mark.parametrize("seed", range(TRIES))
def test_exactly_the_injected_faults_are_named_and_the_repair_keeps_the_outputs(
    seed, model, normal, npz, check, repair, snr
):
    chance = random.Random(seed)
    size = chance.randint(4, 25)
    faulty = chance.sample(range(1, size), chance.randint(1, 3))
    bodies = ["", ""]
    for number in range(1, size):
        names = {"y": f"v{number}", "a": f"v{number - 1}", "b": f"v{chance.randrange(number)}"}
        forms = chance.choice(FAULTS) if number in faulty else [f"{{y}} = {chance.choice(HEALTHY)}"] * 2
        bodies = [f"{body}\n{form.format(**names)}" for body, form in zip(bodies, forms, strict=True)]
    kernel = normal(3, 3, 1)
    weights = {"w": normal(4, 4), "bias": normal(4), "kernel": kernel, "kernel64": kernel.astype("float64")}
    weights.update(half=np.float16(0.75), full=np.float32(0.75))
    head = f"m (float[2, 3, 4] v0) => (float[2, 3, 4] v{size - 1})"
    broken, sound = (model(f"{head} {{{body}}}", name=f"{at}.onnx", **weights) for at, body in enumerate(bodies))
    feeds = {"v0": normal(2, 3, 4)}
    assert set().union(*check(broken, "--inputs", npz(**feeds)).blamed.values()) == {f"v{number}f" for number in faulty}
    results = [onnxruntime.InferenceSession(path).run(None, feeds)[0] for path in (sound, repair(broken)[1])]
    assert np.allclose(*results, rtol=1e-4, atol=1e-5)


def any_report(chance):
    def text():
        return "".join(chance.choices('aZ é€😀\n\r\t"\\<&>[]|`\x00\x1b\u2028\ud800', k=chance.randrange(12)))

    cells = [
        Outcome(
            Cell("torch", "cpu", "float16", f"op{number}"),
            chance.choice(STATUSES),
            message=text(),
            error=chance.choice([None, chance.random()]),
            fallback=chance.choice([None, Fallback(text(), True)]),
        )
        for number in range(chance.randrange(5))
    ]
    findings = [Finding("x", "warning", text(), text(), text(), text(), [text()])]
    paths = [Path("torch", "cpu", "float16", chance.choice(STATUSES), text())]
    return Report("check", True, text(), None, findings, cells, paths, paths[0]).document()


@pytest.mark.parametrize("seed", range(TRIES))
def test_a_report_survives_a_round_trip(seed, tmp_path):
    document = any_report(random.Random(seed))
    for extension in reports.FORMATS:
        reports.save(document, str(tmp_path / f"report{extension}"))
    path = tmp_path / "report.json"
    assert stored.load(str(path)) == document
    path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode(["utf-16", "utf-8-sig", "utf-16-be"][seed % 3]))
    assert stored.load(str(path)) == document


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        place = chance.randrange(len(data))
        if chance.random() < 0.85:
            data[place] = chance.choice([0, 1, 127, 255, data[place] ^ 1, chance.randrange(256)])
        else:
            data[place : place + chance.randrange(40)] = chance.randbytes(chance.randrange(1, 4))
    return bytes(data)


def survives(capsys, *arguments):
    code, err = main(list(map(str, arguments))), capsys.readouterr().err
    return code in (0, 1) or (code == 2 and len(err.splitlines()) <= 2) or pytest.fail(err)


@pytest.mark.parametrize("seed", range(TRIES))
def test_no_bytes_as_a_model_or_its_inputs_give_a_traceback(seed, model, normal, npz, capsys, tmp_path):
    text = """m (float[n, 2] x, bool c) => (float[n, 2] y) {
        a = MatMul(x, w)  b = Cast<to=1>(a)  k = Constant<value = float[1] {2}>()  s = Softmax<axis=1>(b)
        y = If(c) <then_branch = t () => (float[n, 2] p) { p = Mul(s, k) },
                   else_branch = e () => (float[n, 2] q) { q = com.microsoft.Gelu(s) }> }"""
    chance, path, inputs = random.Random(seed), model(text, w=normal(2, 2)), npz(x=normal(1, 2), c=np.array(True))
    (tmp_path / "bad.npz").write_bytes(damaged(inputs.read_bytes(), chance))
    assert survives(capsys, "check", path, "--inputs", tmp_path / "bad.npz", *ORT, "--dtype", "fp32")
    path.write_bytes(damaged(path.read_bytes(), chance))
    command = [("check",), ("repair", "-o", tmp_path / "out.onnx"), ("optimize", "-o", tmp_path / "out")][seed % 3]
    assert survives(capsys, *command, path, *ORT)


def with_a_part_replaced(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.8:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = with_a_part_replaced(value[key], chance)
        return value
    return chance.choice([None, True, -1, 1e308, "", "ok", [], [[]], {}, {"id": 1}])


def test_no_bytes_as_a_baseline_give_a_traceback(overview, capsys, tmp_path):
    chance, whole = random.Random(0), json.dumps({**overview.json, "cells": overview.json["cells"][:2]})
    (tmp_path / "good.json").write_text(whole)
    for number in range(40 * TRIES):
        changed = json.dumps(with_a_part_replaced(json.loads(whole), chance)).encode()
        (tmp_path / "bad.json").write_bytes(changed if number % 2 else damaged(whole.encode(), chance))
        pair = chance.sample([tmp_path / "good.json", tmp_path / "bad.json"], 2)
        assert survives(capsys, "diff", *pair, "--report", tmp_path / f"diff{chance.choice(list(reports.FORMATS))}")
