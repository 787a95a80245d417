"""Ops and backends that a file or a package adds."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ORT = ("--backend", "onnxruntime", "--device", "cpu")
PROBES = """import numpy as np
import doctor
from {helper} import slope
OPS = [
    doctor.Op(
        "my_swish",
        inputs={{"x": np.random.randn(4, 6)}},
        reference=lambda x: x / (1 + np.exp(-slope * x)),
        torch="x * torch.sigmoid(slope * x)",
        onnx="Mul(x, Sigmoid(x))",
    )
]
"""


@pytest.fixture
def probes(tmp_path):
    (tmp_path / "helper.py").write_text("slope = 1\n")
    (tmp_path / "mine.py").write_text(PROBES.format(helper="helper"))
    return tmp_path / "mine.py"


@pytest.fixture
def package(tmp_path):
    """The environment of an install that has it, beside a numpy that no other interpreter may get."""
    site = tmp_path / "site"
    (site / "theirs-1.0.dist-info").mkdir(parents=True)
    (site / "theirs-1.0.dist-info/METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    points = "[optdoctor.probes]\nswish = theirs.ops\n[optdoctor.backends]\nreference = theirs.backend\n"
    (site / "theirs-1.0.dist-info/entry_points.txt").write_text(points)
    shutil.copytree(Path(__file__).parents[1] / "backends/reference", site / "theirs/backend")
    (site / "numpy.py").write_text("raise ImportError")
    (site / "theirs/__init__.py").write_text("slope = 1\n")
    (site / "theirs/ops.py").write_text(PROBES.format(helper="."))

    def command(*arguments):
        """Only the command's own process has the folder on its path."""
        code = f"import sys; sys.path.append({str(site)!r}); from doctor.cli import main; sys.exit(main())"
        return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, cwd=tmp_path)

    command.site = site
    return command


def test_cells_fallbacks_and_a_cache_that_follows_the_code(doctor, probes):
    def matrix():
        return doctor("matrix", *ORT, "--probes", probes, "--op", "my_swish,add", "--json", cwd=probes.parent)

    cells = matrix().cells
    assert cells["onnxruntime/cpu/float32/my_swish"]["status"] == "ok"
    assert cells["onnxruntime/cpu/bfloat16/my_swish"]["fallback"]["cell"] == "onnxruntime/cpu/float32/my_swish"
    assert all(cell["cached"] for cell in matrix().cells.values())
    probes.with_name("helper.py").write_text("slope = 1.5\n")
    result = matrix()
    assert {cell["op"] for cell in result.cells.values() if cell["cached"]} == {"add"}
    assert result.cells["onnxruntime/cpu/float32/my_swish"]["status"] == "wrong"
    assert result.findings["probe-suspect"]["where"] == [{"file": "mine.py", "line": 5}]


def test_a_late_import_and_a_mask(doctor, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import doctor, numpy as np\n"
        "def kernel(x):\n    import late\n    return late.factor * x\n"
        "OPS = [doctor.Op('masked', {'x': [-1.0, 1, 2]}, lambda x: np.where(x > 0, x, -1e9),"
        " 'kernel(x).masked_fill(x < 0, -1e9)', dtypes='float32')]"
    )
    for factor, status in (("1", "ok"), ("-1", "wrong")):
        (tmp_path / "late.py").write_text(f"factor = {factor}")
        result = doctor("matrix", "--probes", "mine.py", "--op=masked", "--backend=torch", "--json", cwd=tmp_path)
        assert result.cells["torch/cpu/float32/masked"]["status"] == status
    assert "op-wrong" not in result.findings


def test_the_config_serves_the_reproducer_the_marker_and_supports(doctor, probes):
    folder = probes.parent
    (folder / "pyproject.toml").write_text('[tool.optdoctor]\nprobes = ["mine.py"]\n')
    (folder / "bug.py").write_text(doctor("reproduce", "torch/cpu/float32/my_swish@backward", cwd=folder).out)
    assert subprocess.check_output([sys.executable, "bug.py"], cwd=folder, text=True).startswith("ok")
    (folder / "test_it.py").write_text(
        "import doctor, pytest\n"
        "@pytest.mark.requires_ops('my_swish', backend='onnxruntime')\n"
        "def test_runs(): assert doctor.supports('my_swish@edges', backend='onnxruntime')\n"
        "@pytest.mark.requires_ops('my_swish', dtype='bfloat16', backend='onnxruntime')\n"
        "def test_skipped(): assert False\n"
    )
    assert "1 passed, 1 skipped" in subprocess.check_output([sys.executable, "-m", "pytest"], cwd=folder, text=True)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("OPS = [", "OPS = [[", "mine.py:4: SyntaxError"),
        ("np.exp", "np.epx", "mine.py:8: AttributeError"),
        ("x / (1", "np.log(x) / (1", "mine.py:5: ValueError: the reference of my_swish gives NaN"),
        ("Sigmoid(x)", "Sigmoid(y)", "mine.py:5: ValueError: an expression of my_swish uses 'y'"),
        ("my_swish", "relu", "mine.py:5: optdoctor has an op called 'relu' already"),
        ("OPS", "ops", "mine.py must set OPS"),
    ],
)
def test_a_mistake_names_its_line(doctor, probes, old, new, said):
    probes.write_text(probes.read_text().replace(old, new))
    result = doctor("matrix", *ORT, "--probes", "mine.py", cwd=probes.parent)
    assert (result.code, len(result.err.splitlines())) == (2, 1)
    assert said in result.err


def test_a_package_runs_in_the_2023_stack_with_nothing_installed_there(package, stack, tmp_path):
    required = [f"--require={backend}/cpu/float32/my_swish" for backend in ("torch", "onnxruntime", "openvino")]
    done = package("matrix", "--python", stack("2023"), "--op", "my_swish", *ORT, *required)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2.0.1" in done.stdout
    shutil.copytree(package.site / "theirs", tmp_path / "theirs")
    (tmp_path / "bug.py").write_text(package("reproduce", "torch/cpu/float32/my_swish").stdout)
    assert subprocess.check_output([stack("2023"), tmp_path / "bug.py"], text=True).startswith("ok")


def test_a_package_adds_a_backend(package):
    done = package("matrix", "--backend", "reference", "--op", "my_swish,matmul", "--require", "reference/*")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "✓ 2 cells: 2 ok")
    init = package.site / "theirs/backend/__init__.py"
    init.write_text(init.read_text().replace("BACKEND = Reference()", "BACKEND = Referee()"))
    done = package("list")
    assert done.returncode == 2
    assert f"theirs/backend/__init__.py:{len(init.read_text().splitlines())}: NameError" in done.stderr
