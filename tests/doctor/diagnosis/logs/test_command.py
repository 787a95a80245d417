"""``doctor explain`` as a command: cells, exit statuses, limits, and text that stays text."""

import gzip
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from doctor.diagnosis.logs import reading
from doctor.diagnosis.logs.kinds import KINDS

HALF = "RuntimeError: \"{}\" not implemented for 'Half'\n"
FILLER = "2025-01-02 03:04:05 INFO step done, all is well\n"


def test_a_named_cell_is_run_and_kept_apart_from_the_log(doctor):
    result = doctor(
        "explain", "-", "--json", stdin="starting\n" + HALF.format("cdist") + HALF.format("addmm_impl_cpu_")
    )
    (finding,) = result.json["findings"]
    assert [quote["line"] for quote in finding["log"]] == [2, 3]
    assert result.cells["torch/cpu/float16/cdist"]["fallback"]["verified"]
    assert "cdist in float16 on the CPU fails here too" in finding["ran"]
    assert "matmul in float16 on the CPU works" in finding["ran"]
    assert (result.code, finding["guess"]) == (0, "")


def test_an_absent_device_is_not_run(doctor):
    result = doctor("explain", "-", "--json", stdin=HALF.format("avg_pool3d_xpu"))
    assert "was not run" in result.json["findings"][0]["ran"]
    assert "does not fail" not in result.json["findings"][0]["ran"]


def test_an_unknown_op_runs_nothing(doctor):
    result = doctor("explain", "-", "--json", stdin=HALF.format("made_up_cpu"))
    assert (result.code, result.cells, result.json["findings"][0]["ran"]) == (0, {}, "")


@pytest.mark.parametrize("log", ["KeyError: 'price'", ""])
def test_nothing_recognised(doctor, log):
    result = doctor("explain", "-", stdin=log)
    assert result.code == 1
    assert "nothing was recognised" in result.out.lower()


def test_bad_input(doctor, tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(b"text"))
    (tmp_path / "log.md").write_text("text")
    with open(tmp_path / "huge.log", "wb") as file:
        file.truncate(reading.LIMIT + 1)
    for arguments, cause in (
        (["absent.log"], "No such file"),
        (["."], "folder"),
        (["log.gz"], "gzip"),
        (["huge.log"], "256 MB"),
        (["log.md", "--report", "log.md"], "overwrite"),
        (["log.md", "--python", "absent/python"], "interpreter"),
    ):
        result = doctor("explain", *arguments, cwd=tmp_path)
        assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
        assert cause in result.err


def test_an_endless_pipe_is_refused():
    writer = "import sys\nwhile True: sys.stdout.buffer.write(bytes(2**20))"
    with subprocess.Popen([sys.executable, "-c", writer], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as source:
        command = [sys.executable, "-m", "doctor", "explain", "-"]
        done = subprocess.run(command, stdin=source.stdout, capture_output=True, check=False)
        source.kill()
    assert done.returncode == 2
    assert b"standard input is over the limit of 256 MB" in done.stderr


@pytest.mark.parametrize("ending", ["\n", " "])
def test_a_message_is_found_across_the_edge_of_a_piece(explain, ending):
    filler = FILLER.replace("\n", ending)
    for edge in (reading.BLOCK - reading.MARGIN, reading.BLOCK):
        for back in range(0, 140, 20):
            before = (filler * 6000)[: edge - back] + " "
            (finding,) = explain(before + HALF.format("made_up_cpu").replace("\n", ending) + filler * 6000)
            assert finding["title"].endswith("float16 kernel on the CPU for made_up_cpu")
            assert [quote["line"] for quote in finding["log"]] == [before.count("\n") + 1]


def test_a_long_log_is_read_whole(explain):
    error = "[rank3]: " + HALF.format("made_up_cpu").replace("implem", "imple\n[rank3]: m")
    (finding,) = explain(("torch 2.0.1+cpu\n" + FILLER * 20000 + error * 3000 + FILLER * 9000).encode("utf-16"))
    assert (finding["id"], [quote["line"] for quote in finding["log"]]) == ("torch-cpu-build", [1, 20002])


def test_the_log_s_text_stays_text(doctor, tmp_path):
    token, markup = "hf_" + "a" * 30, "[bold]<script>x</script>```{op}\x07"
    log = f"/home/someone/a.py {token} {markup} Type (tensor(float16)) of output arg (y) of node ({markup}) does not "
    reports = [tmp_path / f"report.{kind}" for kind in ("md", "html", "xml")]
    flags = [word for path in reports for word in ("--report", path)]
    result = doctor("explain", "-", *flags, stdin=f"{log}match expected type (tensor(float)).")
    markdown, page, _ = texts = [path.read_text("utf-8") for path in reports]
    for text in (result.out, *texts):
        assert "~/a.py" in text
        assert not any(part in text for part in (token, "someone", "\x07"))
    assert "[bold]<script>" in result.out
    assert "<script>x" not in page
    assert "````\nLine 1:" in markdown
    assert "<script>x" in ElementTree.parse(reports[2]).find(".//failure").text


_PIECES = [part.encode() for kind in KINDS for wording in kind.wordings for part in (wording, *wording.split("{"))]
_MESSAGES = st.builds(
    lambda wording, value: value.join(part.rpartition("}")[2].encode() for part in wording.split("{")),
    st.sampled_from([wording for kind in KINDS for wording in kind.wordings]),
    st.sampled_from([b"Half", b"7", b"1.2.3", b"a::b", b"float16", b"Conv", b"{x}", b"\xff", b"", b"9" * 400]),
)


@settings(max_examples=250, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.binary(max_size=12) | st.sampled_from(_PIECES) | _MESSAGES | st.just(b" onnx nncf fp16 \n")))
def test_no_bytes_give_a_traceback(explain, parts):
    for finding in explain(b"".join(parts)):
        assert all(finding[field] for field in ("title", "cause", "fix", "log"))
