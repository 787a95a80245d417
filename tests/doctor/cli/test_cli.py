"""Usage errors, gates, and how the command treats its terminal."""

import os
import subprocess
import sys

import pytest

ORT = ("matrix", "--backend", "onnxruntime", "--device", "cpu")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--op", "conv2"], "Did you mean 'conv2d'?"),
        (["matrix", "--dtype", "flaot16"], "Did you mean 'float16'?"),
        (["matrix", "--device", "cude"], "Did you mean 'cuda'?"),
        (["matrix", "--backend", "onnxruntim"], "Did you mean 'onnxruntime'?"),
        (["matrix", "--op", "zzz*"], "no op matches"),
        (["matrix", "--op", "conv2d", "--dtype", "bool"], "no cell has"),
        (["--require", "torch/cpu/float16/conv2"], "Did you mean 'conv2d'?"),
        (["--require", "nothing*"], "matches no cell"),
        (["matrx"], "Did you mean 'matrix'?"),
        (["--jobs", "0"], "above zero"),
        (["--python", "no-such-python"], "cannot examine"),
        (["--python", __file__], "cannot examine"),
        (["--report", "missing/report.json"], "does not exist"),
        (["--report", "report.pdf"], "must end in"),
        (["reproduce", "conv2d"], "not one cell's id"),
    ],
)
def test_bad_usage_exits_2_before_any_work(doctor, in_workers, tmp_path, arguments, said):
    result = doctor(*arguments, env=in_workers(f"open({str(tmp_path / 'started')!r}, 'w')"))
    assert (result.code, result.out) == (2, "")
    assert said in result.err
    assert len(result.err.splitlines()) <= 2
    assert not (tmp_path / "started").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs /bin/sh")
def test_a_program_that_is_not_python(doctor):
    result = doctor("--python", "/bin/sh")
    assert result.code == 2
    assert "cannot examine '/bin/sh'" in result.err


def test_filters_take_aliases_and_globs(doctor):
    result = doctor("matrix", "--backend", "ORT", "--device", "cpu", "--dtype", "FP16", "--op", "conv?d", "--json")
    assert set(result.cells) == {f"onnxruntime/cpu/float16/conv{rank}d" for rank in (1, 2, 3)}


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["--op", "nhwc_conv"], 0),
        (["--op", "nhwc_conv", "--require", "*/float32/*"], 1),
        (["--op", "matmul", "--require", "*/fp16/matmul"], 0),
        (["--op", "matmul", "--require", "*/fp16/matmul", "--native"], 1),
        (["--op", "matmul", "--require", "onnxruntime/cpu/float32/nhwc_conv"], 1),
        (["--op", "matmul", "--require", "onnxruntime/cann/float32/matmul"], 1),
        (["--op", "matmul", "--device", "cann"], 1),
    ],
)
def test_gates(doctor, arguments, code):
    result = doctor(*ORT, *arguments, "--json")
    assert (result.code, result.json["ok"]) == (code, code == 0)


def test_colour_only_where_it_is_wanted(doctor):
    arguments = (*ORT, "--op", "add")
    assert "\x1b[" in doctor(*arguments, env={"FORCE_COLOR": 1, "TERM": "xterm"}).out
    assert "\x1b" not in doctor(*arguments, env={"FORCE_COLOR": 1, "NO_COLOR": 1}).out


def test_an_ascii_console(doctor):
    result = doctor(*ORT, "--op", "add", env={"PYTHONIOENCODING": "ascii"})
    assert result.out.startswith("+ ")
    assert result.out.isascii()
    assert "\\u" not in result.out


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_progress_goes_to_a_terminal_and_not_into_the_json():
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "doctor", *ORT, "--op", "add", "--no-cache", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env={**os.environ, "TERM": "xterm"})
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"ONNX Runtime" in shown.read(1 << 16)
    assert done.stdout.startswith(b"{")
    assert b"\x1b" not in done.stdout


def test_a_users_own_matrix_py_is_named(doctor, tmp_path):
    (tmp_path / "matrix.py").write_text("")
    result = doctor(cwd=tmp_path)
    assert result.code == 2
    assert "matrix.py hides optdoctor's own package" in result.err


def _imported_by(code):
    code += "\nimport sys; print(*sys.modules, file=sys.stderr)"
    return set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr.split())


def test_the_command_imports_no_backend():
    imported = _imported_by("from doctor.cli import main; assert main(['--op', 'add', '--dtype', 'float32']) == 0")
    assert "matrix.session" in imported
    assert not imported & {"torch", "onnxruntime", "openvino", "nncf", "coremltools"}


def test_importing_doctor_and_its_plugin_loads_nothing_else():
    assert _imported_by("import doctor") - _imported_by("") <= {"doctor", "__future__"}
    extra = _imported_by("import doctor.pytest_plugin") - _imported_by("import pytest")
    assert extra == {"doctor", "doctor.pytest_plugin"}
