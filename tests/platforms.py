"""Build emulated platforms on x86-64 Linux: ``python tests/platforms.py [NAME ...]``.

Each is a folder beside the stacks of ``stacks.py``, whose ``bin/python`` starts that platform's interpreter with this
checkout importable. The wheels are the real ones, so results are real. Timings mean nothing. ONNX Runtime is the
only backend, unless DOCTOR_TEST_PLATFORMS is ``whole``. It needs uv, micromamba, and Debian's wine, wine64, qemu-user,
libc6-arm64-cross and libstdc++6-arm64-cross.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from stacks import PROJECT, ROOT, UV, build_each

PYTHON = "3.11"
POSIX_PACKAGES = f"lib/python{PYTHON}/site-packages"
IS_WHOLE = os.environ.get("DOCTOR_TEST_PLATFORMS") == "whole"
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu/lib")
NEOVERSE_N1 = {
    "Features": "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp",
    "CPU implementer": "0x41",
    "CPU architecture": "8",
    "CPU variant": "0x3",
    "CPU part": "0xd0c",
    "CPU revision": "1",
}


def install(prefix, conda_platform, wheel_platform, site_packages, pins, backends):
    packages = [*PROJECT["dependencies"], "onnxruntime", *pins]
    packages += ["onnx-ir", "onnxscript", "openvino", *backends] if IS_WHOLE else []
    create = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge", "--platform", conda_platform]
    subprocess.run([*create, "-p", prefix, f"python={PYTHON}"], check=True)
    foreign = ["--python-version", PYTHON, "--python-platform", wheel_platform, "--target", prefix / site_packages]
    subprocess.run(
        [*UV, "pip", "install", "--python", sys.executable, "--compile-bytecode", *foreign, *packages],
        check=True,
    )
    (prefix / site_packages / "optdoctor.pth").write_text(os.path.relpath(ROOT, prefix / site_packages), "utf-8")


def write_launcher(folder, *command, **variables):
    """The host's choice of BLAS kernels would not run on the emulated CPU."""
    settings = [f"{name}={value}" for name, value in variables.items()]
    line = shlex.join(map(str, ["env", "-u", "OPENBLAS_CORETYPE", "-u", "OPENBLAS_L2_SIZE", *settings, *command]))
    launcher = folder / "bin" / "python"
    launcher.parent.mkdir(parents=True)
    launcher.write_text(f'#!/bin/sh\nexec {line} "$@"\n', "utf-8")
    launcher.chmod(0o755)


def write_qemu_launcher(folder, interpreter, site_packages, *qemu):
    """As in a venv, Python takes the launcher for ``sys.executable``, so its children are emulated too."""
    write_launcher(folder, *qemu, "-0", folder / "bin" / "python", interpreter)
    (folder / "pyvenv.cfg").write_text(f"home = {interpreter.parent}\n", "utf-8")
    (folder / POSIX_PACKAGES).parent.mkdir(parents=True)
    (folder / POSIX_PACKAGES).symlink_to(site_packages)


def windows(folder):
    """Wine 8 lacks a function that numpy 2 calls. With its own C++ runtime, an exception inside torch crashes."""
    prefix, pins = folder / "prefix", ("numpy<2", "ml_dtypes<0.6")
    install(prefix, "win-64", "x86_64-pc-windows-msvc", "Lib/site-packages", pins, ["torch==2.13.0"])
    libraries = "vcruntime140,vcruntime140_1,msvcp140,concrt140=n,b;mscoree,mshtml=;winedbg.exe=d"
    variables = {"WINEPREFIX": folder / "wine", "WINEDEBUG": "-all", "WINEDLLOVERRIDES": libraries}
    # OpenMP would ask for NUMA nodes.
    write_launcher(folder, "wine", prefix / "python.exe", KMP_AFFINITY="disabled", **variables)


def arm(folder):
    """QEMU looks for a file under ``-L`` first. ONNX Runtime crashes on the host's /proc/cpuinfo."""
    prefix, root = folder / "prefix", folder / "root"
    install(prefix, "linux-aarch64", "aarch64-manylinux_2_36", POSIX_PACKAGES, (), ["torch==2.9.1", "nncf"])
    shutil.copytree(ARM_LIBRARIES, root / "lib", symlinks=True)
    (root / "proc").mkdir()
    # This folder also hides the host's list of processes, and psutil fails on an empty one.
    (root / "proc" / "1").symlink_to("/proc/1")
    cores = [{"processor": number, **NEOVERSE_N1} for number in range(os.cpu_count())]
    entries = ("".join(f"{name}\t: {value}\n" for name, value in core.items()) for core in cores)
    (root / "proc" / "cpuinfo").write_text("\n".join(entries) + "\n", "utf-8")
    interpreter = prefix / "bin" / f"python{PYTHON}"
    write_qemu_launcher(folder, interpreter, prefix / POSIX_PACKAGES, "qemu-aarch64", "-cpu", "neoverse-n1", "-L", root)


def haswell(folder):
    """This interpreter, with AVX2 and no VNNI. The features that are taken away are those that QEMU warns of."""
    qemu = "qemu-x86_64", "-cpu", "Haswell-noTSX,-pcid,-x2apic,-tsc-deadline,-invpcid"
    write_qemu_launcher(folder, Path(sys.executable).resolve(), sysconfig.get_path("purelib"), *qemu)


if __name__ == "__main__":
    build_each({"windows": windows, "arm": arm, "haswell": haswell})
