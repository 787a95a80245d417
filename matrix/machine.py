"""The accelerators and their drivers, as the operating system shows them."""

import os
import sys
from typing import NamedTuple

from probes.runtime.gpus import query

#: Files and folders that change with a driver, an accelerator or a system library.
_WATCHED = ("/etc/ld.so.cache", "/etc/OpenCL/vendors", "/opt/rocm", "/usr/local/cuda")
_DEVICE_NODES = ("/dev/dri", "/dev/accel")


class Gpu(NamedTuple):
    name: str
    driver: str


class Machine(NamedTuple):
    gpus: list[Gpu]
    stamps: list[str]


def _gpus() -> list[Gpu]:
    listing = query("name,driver_version")
    rows = [[*map(str.strip, line.split(",")), ""] for line in listing.splitlines() if line.strip()]
    return [Gpu(row[0], row[1]) for row in rows if "No devices" not in row[0]]


def _stamps() -> list[str]:
    search = os.environ.get("PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH", "").split(os.pathsep)
    stamps = [f"{path} {os.stat(path).st_mtime_ns}" for path in (*_WATCHED, *search) if os.path.exists(path)]
    return stamps + [str(sorted(os.listdir(path))) for path in _DEVICE_NODES if os.access(path, os.R_OK)]


def examine() -> Machine:
    return Machine(_gpus(), _stamps())
