"""The step and the user's line, from tracebacks as Python, Rich, IPython and pytest print them."""

import subprocess
import sys

import pytest

SCRIPT = """\
import numpy as np
from onnxruntime.quantization import quant_utils

def test_shrink():
    quant_utils.quantize_nparray(999, np.ones(2), 1.0, 0)
"""
RICH = "import rich.traceback; rich.traceback.install(width={}); import shrink; shrink.test_shrink()"
PRINTERS = {
    "python": ["-c", "import shrink; shrink.test_shrink()"],
    "rich": ["-c", RICH.format(100)],
    "narrow rich": ["-c", RICH.format(50)],
    "pytest": ["-m", "pytest", "-p", "no:optdoctor", "shrink.py"],
    "short pytest": ["-m", "pytest", "-p", "no:optdoctor", "--tb=short", "shrink.py"],
}
INSTALLED = "/env/lib/python3.11/site-packages"


def frames(*paths):
    return "Traceback (most recent call last):\n" + "".join(
        f'  File "{path}", line 9, in f\n    g()\n' for path in paths
    )


@pytest.mark.parametrize("arguments", PRINTERS.values(), ids=PRINTERS)
def test_a_real_error_gives_its_step_and_line(explain, tmp_path, arguments):
    pytest.importorskip("onnxruntime")
    (tmp_path / "shrink.py").write_text(SCRIPT)
    ran = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, check=False)
    (finding,) = explain(ran.stdout + ran.stderr)
    assert (finding["id"], bool(finding["guess"])) == ("step-onnx-quantization", True)
    assert "doctor check" in finding["command"]
    assert (finding["where"][0]["file"].endswith("shrink.py"), finding["where"][0]["line"]) == (True, 5)


@pytest.mark.parametrize(
    "log",
    [
        "Cell In[4], line 2\n----> 2 ct.convert(m)\n\n"
        f"File {INSTALLED}/coremltools/converters/a.py:50, in convert(model)\n---> 50 b()\n\nKeyError: 'x'\n",
        "<ipython-input-4-9f> in <cell line: 2>()\n      1 m = 1\n----> 2 ct.convert(m)\n\n"
        f"{INSTALLED}/coremltools/converters/a.py in convert(model)\n---> 50 b()\n\nKeyError: 'x'\n",
    ],
)
def test_a_notebook_gives_its_cell(explain, log):
    (finding,) = explain(log)
    assert (finding["id"], finding["where"]) == ("step-coreml-conversion", [{"file": "notebook cell", "line": 2}])


@pytest.mark.parametrize(
    "log",
    [
        frames("/home/kim/onnx/notes.py", f"{INSTALLED}/pandas/core/frame.py") + "KeyError: 1",
        frames("/opt/bitsandbytes/env/site-packages/pandas/core/frame.py") + "KeyError: 'price'",
        frames("a.py", f"{INSTALLED}/torch/nn/modules/linear.py") + "RuntimeError: shapes cannot be multiplied",
        frames("a.py", f"{INSTALLED}/torch/onnx/utils.py") + "KeyboardInterrupt",
        frames("a.py", f"{INSTALLED}/torch/onnx/utils.py") + "PermissionError: [Errno 13] out/model.onnx",
    ],
)
def test_an_unrelated_error_gets_nothing(explain, log):
    assert explain(log) == []


def test_a_known_cause_needs_no_guess_beside_it(explain):
    inner = (
        frames(f"{INSTALLED}/torch/export/_trace.py") + "RuntimeError: Could not guard on data-dependent expression\n"
    )
    outer = frames("C:\\Users\\kim\\pack.py", f"{INSTALLED}/torch/onnx/utils.py") + "OnnxExporterError: it failed\n"
    assert [finding["id"] for finding in explain(f"{inner}\nDuring handling:\n\n{outer}")] == ["export-data-dependent"]
    assert explain(outer)[0]["where"] == [{"file": "~/pack.py", "line": 9}]


def test_frames_decide_what_a_general_message_means(explain):
    message = "TypeError: Net.forward() missing 1 required positional argument: 'mask'\n"
    exporting = frames(f"{INSTALLED}/torch/onnx/utils.py")
    assert [finding["id"] for finding in explain(exporting + message)] == ["export-inputs"]
    earlier = f"{exporting}KeyboardInterrupt\n"
    assert explain(earlier + frames("train.py") + message) == []


def test_a_retyped_message_is_a_guess(explain):
    (finding,) = explain("it says: Flashattention only suport fp16 and bf16 data types")
    assert (finding["id"], "float16" in finding["guess"]) == ("attention-needs-half", True)
    assert explain("FlashAttention is fast, and fp16 and bf16 are the only data types that I care to support") == []


@pytest.mark.parametrize(
    ("library", "torch", "words"),
    [
        ("libcublasLt.so.11", "torch==2.2.0+cu121", "CUDA 11 wheel on a CUDA 12 machine"),
        ("libcufft.so.10", "CUDA used to build PyTorch: 12.4", "CUDA 11 wheel on a CUDA 12 machine"),
        ("libcublasLt.so.12", "PyTorch version: 2.1.0+cu118", "CUDA 12 wheel on a CUDA 11 machine"),
        ("libcublasLt.so.12", "torch 2.2.0+cu121", "is missing"),
    ],
)
def test_the_versions_in_the_log_tell_the_wrong_wheel(explain, library, torch, words):
    log = (
        f"Failed to load library libonnxruntime_providers_cuda.so with error: {library}: cannot open shared object file"
    )
    (finding,) = explain(f"{log}\n{torch}\n")
    assert words in finding["cause"]


def test_a_logger_that_names_its_file_is_no_traceback(explain):
    assert explain(f"{INSTALLED}/bitsandbytes/cextension.py:31: loaded\nall is well\n") == []


def test_a_later_error_has_no_part_in_an_earlier_traceback(explain):
    earlier = frames("pack.py", f"{INSTALLED}/torch/onnx/utils.py") + "KeyError: 'a'\nretrying\n"
    finding, _ = explain(f"{earlier}RuntimeError: Expected all tensors to be on the same device\n")
    assert (finding["where"], "exported" in finding["cause"]) == ([], False)


def test_one_line_gives_one_finding(explain):
    log = frames(f"{INSTALLED}/bitsandbytes/nn.py") + "AttributeError: module 'bitsandbytes' has no attribute 'x'"
    assert [finding["id"] for finding in explain(log)] == ["library-lacks-name"]


def test_the_effect_of_an_effect_keeps_its_line(explain):
    log = "CUDA Setup failed despite a GPU\nlibcudart.so: cannot open shared object file\n"
    (finding,) = explain(f"{log}cuDNN error: CUDNN_STATUS_BAD_PARAM")
    assert [quote["line"] for quote in finding["log"]] == [1, 2, 3]


@pytest.mark.parametrize("path", ["/data/home/kim/a.py", "/mnt/c/Users/kim/a.py", "C:\\Users\\Kim Lee\\a.py"])
def test_no_home_folder_is_shown(explain, path):
    (finding,) = explain(frames(path, f"{INSTALLED}/torch/onnx/utils.py") + "KeyError: 'a'")
    assert finding["where"][0]["file"] == "~/a.py"


EXPORTING = frames("pack.py", f"{INSTALLED}/torch/export/_trace.py")


def test_the_source_that_a_traceback_shows_is_no_error(explain):
    log = f"{EXPORTING}        except ConstraintViolationError as error:\nAttributeError: reshap\n"
    assert [finding["id"] for finding in explain(log)] == ["step-torch-export"]


def test_a_warning_does_not_hide_the_error(explain):
    findings = explain(f"pthread_setaffinity_np failed\n{EXPORTING}KeyError: 1\n")
    assert [finding["id"] for finding in findings] == ["runtime-threads", "step-torch-export"]


def test_a_project_may_be_named_as_a_library(explain):
    assert explain(frames("/work/torchao/main.py", "/work/torchao/tools.py") + "KeyError: 1") == []
    (finding,) = explain(frames("/work/main.py", "/work/torchao/tools.py") + "KeyError: 1")
    assert finding["id"] == "step-torchao"


def test_the_line_that_dynamo_traced_comes_first(explain):
    log = f'{EXPORTING}KeyError: 1\n\nfrom user code:\n   File "net.py", line 3, in forward\n    x[1]\n'
    assert [place["file"] for place in explain(log)[0]["where"]] == ["net.py", "pack.py"]


def test_a_traceback_may_lie_across_two_pieces_of_a_log(explain):
    log = "all is well\n" * 21480 + frames("a.py", *[f"{INSTALLED}/torch/export/_trace.py"] * 90) + "KeyError: 1\n"
    (finding,) = explain(log + "all is well\n" * 30000)
    assert finding["log"][0]["text"] == "KeyError: 1"


def test_an_error_at_import_is_not_blamed_on_the_model(explain):
    log = frames("pack.py", f"{INSTALLED}/onnxruntime/quantization/tables.py") + "KeyError: 1"
    assert [finding["id"] for finding in explain(log)] == ["step-onnx-quantization"]
    (finding,) = explain(log.replace("in f", "in <module>"))
    assert (finding["id"], finding["where"][0]["file"]) == ("step-import", "pack.py")
    assert explain(frames("/work/run.py", "/work/onnx/pack.py").replace("in f", "in <module>") + "KeyError: 1") == []


@pytest.mark.parametrize("dots", ["...", "…"])
def test_a_path_may_be_shortened_by_hand(explain, dots):
    (finding,) = explain(frames(f"{dots}/coremltools/converters/ops.py") + "KeyError: 1")
    assert finding["id"] == "step-coreml-conversion"
