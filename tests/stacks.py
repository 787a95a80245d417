"""Build the other stacks that some tests examine: ``python tests/stacks.py [NAME ...]``. It needs uv and Python 3.11.

They go to ``DOCTOR_TEST_STACKS``, or to ``.stacks``. uv finds each Python, or fetches it.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parent.parent
FOLDER = Path(os.environ.get("DOCTOR_TEST_STACKS") or ROOT / ".stacks").absolute()


def floors(*extras):
    """The lowest releases that pyproject.toml allows: of the base install, or of these extras."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    listed = [line for name in extras for line in project["optional-dependencies"][name]] or project["dependencies"]
    return [line.replace(">=", "==") for line in listed if ">=" in line]


STACKS = {
    "2023": ("3.10", "-r", ROOT / "tests" / "stack-2023.txt"),
    "py38": ("3.8", "onnxruntime==1.14.1"),
    "ortgpu": ("3.11", "onnxruntime-gpu"),
    "floors": ("3.10", *floors(), *floors("test")),
    "floors-repair": ("3.10", *floors("repair"), "onnxruntime", *[line.split("==")[0] for line in floors()]),
}


def build(name):
    version, *requirements = STACKS[name]
    path = FOLDER / name
    if path.exists():
        print(f"{path} is there already")
        return
    uv = [sys.executable, "-m", "uv", "--quiet"]
    try:
        subprocess.run([*uv, "venv", "--no-project", "--python", version, path], check=True)
        subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", path, *requirements], check=True)
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)  # or the tests would take it for whole
        raise
    print(f"built {path}")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(STACKS):
        sys.exit(f"unknown stack {unknown.pop()}. Known: {', '.join(STACKS)}")
    for wanted in sys.argv[1:] or STACKS:
        build(wanted)
