"""How many threads a model gets on this machine. It is copied into every ``run.py``."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def system_file(path: str) -> str:
    """Empty where the system has none."""
    with suppress(OSError), open(path, encoding="ascii") as file:
        return file.read()
    return ""


def output_of(*command: str) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=15, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()


def threads() -> int:
    """For one model: OMP_NUM_THREADS, or else one for each physical core, within a container's share."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    if not hasattr(os, "sched_getaffinity"):
        known = output_of("sysctl", "-n", "hw.perflevel0.physicalcpu") if sys.platform == "darwin" else ""
        return int(known) if known.isdecimal() else max(cores() // 2, 1)
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    physical = len({system_file(topology.format(number)) or number for number in os.sched_getaffinity(0)})
    quota, _, period = system_file("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(physical, max(int(quota) // int(period), 1)) if quota.isdecimal() else physical
