"""Each kind from a log, in every way that people paste one, and silence on errors of other things."""

import html
import json
import re
import textwrap
from pathlib import Path

import pytest

from doctor.diagnosis.logs import cleaning
from doctor.diagnosis.logs.kinds import KINDS

_, *_PARTS = re.split(r"^===(.*)\n", (Path(__file__).parent / "logs.txt").read_text("utf-8"), flags=re.MULTILINE)
LOGS = [
    (head.partition("|")[0].split(), head.partition("|")[2].strip().split("; "), log)
    for head, log in zip(_PARTS[::2], _PARTS[1::2], strict=True)
]
#: test_real_errors.py provokes these.
PROVOKED = {
    *("calibration-empty", "coreml-lacks-op", "coreml-rank", "external-data"),
    *("input-dtype", "input-names", "not-onnx", "opset-version", "stale-type"),
}


def prefixed(prefix):
    return lambda log: "".join(f"{prefix}{line}\n" for line in log.splitlines())


def broken_at(width):
    return lambda log: "\n".join(
        line[start : start + width] for line in log.splitlines() for start in range(0, len(line), width)
    )


def wrapped(log):
    return "\n".join(
        textwrap.fill(line, 46, break_long_words=False, break_on_hyphens=False) for line in log.split("\n")
    )


PASTED = {
    "colours": lambda log: re.sub(r"\w+", "\x1b[1;31m\\g<0>\x1b[0m", log),
    "colours without the escape": lambda log: re.sub(r"\w+Error", "[0;31m\\g<0>[0m", log),
    "timestamps": lambda log: prefixed("2025-01-02T03:04:05.678Z api-1  | ")(wrapped(log)),
    "ranks": lambda log: prefixed("[rank0]: ")(wrapped(log)) + prefixed("[rank1]: ")(wrapped(log)),
    "server": lambda log: prefixed("(Worker pid=71) ERROR 05-12 10:00:00 [core.py:39] ")(wrapped(log)),
    "logging": lambda log: prefixed("2025-01-02 03:04:05,678 - app.worker - ERROR - ")(wrapped(log)),
    "container": lambda log: "\n".join(
        json.dumps({"log": f"{line}\n", "stream": "stderr"}) for line in wrapped(log).splitlines()
    ),
    "syslog": lambda log: prefixed("Mar  4 09:12:41 box app[12]: ")(wrapped(log)),
    "quoted twice": lambda log: prefixed("> > ")(wrapped(log)),
    "pytest": lambda log: prefixed("E       ")(wrapped(log)),
    "box": lambda log: "".join(f"│ {line:<70} │\n" for line in wrapped(log).splitlines()),
    "console": broken_at(80),
    "quoted console": lambda log: prefixed("> ")(broken_at(80)(log)),
    "console, in a long log": lambda log: broken_at(80)(log) + "\nall is well" * 24000,
    "json": lambda log: json.dumps({"level": "error", "message": f"\x1b[31mfailed\n  File x\n{log}"}),
    "html": lambda log: f"<pre>{html.escape(log)}</pre>",
    "curly quotes": lambda log: log.replace("'", "\u2019").replace('"', "\u201d").replace("r: ", "r:\xa0"),
    "windows": lambda log: f"café\n{log}".replace("\n", "\r\n").encode("cp1252"),
    "utf-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda log: log.encode("utf-16-be"),
    "utf-16 appended": lambda log: b"started\n" + log.encode("utf-16-le"),
}


def advice(findings):
    return " ".join(finding[field] for finding in findings for field in ("title", "cause", "fix"))


@pytest.mark.parametrize(("kinds", "words", "log"), LOGS, ids=[" ".join(kinds) or "unrelated" for kinds, *_ in LOGS])
def test_a_log_gives_its_kinds(explain, kinds, words, log):
    findings = explain(log)
    assert [finding["id"] for finding in findings] == kinds
    assert [word for word in words if word not in advice(findings)] == []
    assert not re.search(r"\{\w+[|}]", advice(findings))
    for quote in (quote for finding in findings for quote in finding["log"]):
        assert quote["text"].split()[-1] in log.splitlines()[quote["line"] - 1] + "..."


@pytest.mark.parametrize("log", [log for *_, log in LOGS], ids=[" ".join(kinds) or "unrelated" for kinds, *_ in LOGS])
def test_pasting_changes_no_diagnosis(explain, log):
    titles = {way: [finding["title"] for finding in explain(paste(log))] for way, paste in PASTED.items()}
    plain = [finding["title"] for finding in explain(log)]
    assert {way: found for way, found in titles.items() if found != plain} == {}


def test_a_line_may_break_anywhere(explain):
    log = "NotImplementedError: The operator 'aten::unfold_backward' is not currently implemented for the MPS device."
    titles = {explain(broken_at(width)(log))[0]["title"] for width in range(20, len(log))}
    assert titles == {"torch has no MPS kernel for aten::unfold_backward"}


def test_every_kind_has_a_log_and_one_entry():
    assert sorted(kind.id for kind in KINDS) == sorted({kind for kinds, *_ in LOGS for kind in kinds} | PROVOKED)


def test_no_wording_is_taken_for_a_loggers_prefix():
    wordings = [wording.encode() for kind in KINDS for wording in kind.wordings]
    assert [one for one in wordings if not cleaning.bare(b"[rank0]: " + one).startswith(one)] == []


def test_a_thread_gives_each_problem_once_and_the_installation_first(explain):
    mixed = "RuntimeError: expected scalar type Half but found Float\n"
    findings = explain(f"{mixed}Same here:\n> {mixed}\nAnd earlier:\nRuntimeError: Numpy is not available\n{mixed}")
    assert [(finding["id"], [quote["line"] for quote in finding["log"]]) for finding in findings] == [
        ("numpy-abi", [6]),
        ("mixed-dtypes", [1]),
    ]


def test_code_that_was_only_shown_is_no_error(explain):
    shown = '        raise AssertionError("Torch not compiled with CUDA enabled")\n'
    assert [finding["id"] for finding in explain(f"{shown}E   RuntimeError: No CUDA GPUs are available")] == ["no-gpu"]


@pytest.mark.parametrize(
    ("mention", "kind"),
    [
        ("PyTorch version: 2.1.0+cpu", "torch-cpu-build"),
        ("- PyTorch version (GPU?): 2.1.0+cpu (False)", "torch-cpu-build"),
        ("| torch | `2.1.0+cpu` |", "torch-cpu-build"),
        ("Successfully installed torch-2.1.0+cpu", "torch-cpu-build"),
        ("Requirement already satisfied: torch in c:\\env\\lib (2.1.0+cpu)", "torch-cpu-build"),
        ("pytorch   2.1.0   py3.10_cpu_0   pytorch", "torch-cpu-build"),
        ("Name: torch\nVersion: 2.1.0+cpu", "torch-cpu-build"),
        (">>> torch.__version__\n'2.1.0+cpu'", "torch-cpu-build"),
        ("Uninstalling torch-2.1.0+cpu:", "cpu-half-kernel"),
        ("torch 2.1.0+cu121\ntorchvision 0.16.0+cpu", "cpu-half-kernel"),
    ],
)
def test_the_build_of_torch_decides_the_cause(explain, mention, kind):
    (finding,) = explain(f"RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'\n{mention}\n")
    assert finding["id"] == kind


def test_each_fix_names_its_own_model(explain):
    failed = "[ONNXRuntimeError] : 1 : FAIL : Load model from {} failed:"
    mixed = (
        "Type parameter (T) of Optype (Add) bound to different types (tensor(float) and tensor(float16) in node (a)."
    )
    log = failed.format("C:\\My Models\\one.onnx") + "Unsupported model IR version: 99, max supported IR version: 9\n"
    findings = explain(log + failed.format("/srv/two.onnx") + mixed)
    assert [finding["command"].split()[2] for finding in findings] == ["one.onnx", "two.onnx"]
