"""Build the other stacks that some tests examine: ``python tests/stacks.py [NAME ...]``. It needs uv and Python 3.11.

They go to ``DOCTOR_TEST_STACKS``, or to ``.stacks``. uv finds each Python, or fetches it.
"""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parent.parent
FOLDER = Path(os.environ.get("DOCTOR_TEST_STACKS") or ROOT / ".stacks").absolute()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
UV = (sys.executable, "-m", "uv", "--quiet")


def floors(*extras):
    """The lowest releases that pyproject.toml allows: of the base install, or of these extras."""
    listed = [line for name in extras for line in PROJECT["optional-dependencies"][name]] or PROJECT["dependencies"]
    return [line.replace(">=", "==") for line in listed if ">=" in line]


STACKS = {
    "2023": ("3.10", "-r", ROOT / "tests" / "stack-2023.txt"),
    "py38": ("3.8", "onnxruntime==1.14.1"),
    "ortgpu": ("3.11", "onnxruntime-gpu"),
    "floors": ("3.10", *floors(), *floors("test")),
    "floors-repair": ("3.10", *floors("repair"), "onnxruntime", *[line.split("==")[0] for line in floors()]),
}


def build_stack(version, requirements, folder):
    subprocess.run([*UV, "venv", "--no-project", "--python", version, folder], check=True)
    subprocess.run([*UV, "pip", "install", "--compile-bytecode", "--python", folder, *requirements], check=True)


def build_each(builders):
    """Those that the command line names, or all. A builder takes its folder."""
    if unknown := set(sys.argv[1:]) - set(builders):
        sys.exit(f"unknown name {unknown.pop()}. Known: {', '.join(builders)}")
    for name in sys.argv[1:] or builders:
        folder = FOLDER / name
        if folder.exists():
            print(f"{folder} is there already")
            continue
        try:
            builders[name](folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)  # or the tests would take it for whole
            raise
        print(f"built {folder}")


if __name__ == "__main__":
    build_each({name: partial(build_stack, version, rest) for name, (version, *rest) in STACKS.items()})
