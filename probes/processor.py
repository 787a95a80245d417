"""The system and the CPU, as the interpreter under test meets them. Under an emulator they are not the host's."""

from __future__ import annotations

import os
import sys


def _cpuinfo() -> dict[str, str]:
    """Of the first core."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            first = file.read(16384).partition("\n\n")[0]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.splitlines())}


def _x86_signature() -> tuple[str, str] | None:
    """The family and the model that CPUID gave this process, from glibc 2.33 on."""
    import ctypes

    if (leaf := getattr(ctypes.CDLL(None), "__x86_get_cpuid_feature_leaf", None)) is None:
        return None
    leaf.restype = ctypes.POINTER(ctypes.c_uint)
    eax = leaf(0)[0]
    return str((eax >> 8 & 0xF) + (eax >> 20 & 0xFF)), str(eax >> 4 & 0xF | eax >> 12 & 0xF0)


def _linux_cpu(architecture: str) -> tuple[str, str]:
    """An emulator passes the host's /proc/cpuinfo on, so that counts only if it agrees with the process."""
    listed = _cpuinfo()
    if "CPU part" in listed and architecture.startswith(("aarch", "arm")):
        numbers = f"implementer {listed.get('CPU implementer')}, part {listed['CPU part']}"
        return listed.get("model name") or f"{architecture} ({numbers})", listed.get("Features", "")
    if architecture != "x86_64":
        return architecture, ""
    signature = _x86_signature()
    if signature and signature != (listed.get("cpu family"), listed.get("model")):
        return f"x86-64 family {signature[0]}, model {signature[1]} (emulated)", ""
    return listed.get("model name", ""), listed.get("flags", "")


def describe() -> dict[str, str]:
    if sys.platform == "win32":
        import platform

        return {"system": f"Windows {platform.version()} {platform.machine()}", "cpu": platform.processor()}
    name = os.uname()
    system = f"{name.sysname} {name.release} {name.machine}"
    if sys.platform == "darwin":  # there the chip's name settles its features
        from probes.runtime.cores import output_of

        return {"system": system, "cpu": output_of("sysctl", "-n", "machdep.cpu.brand_string")}
    cpu, features = _linux_cpu(name.machine)
    return {"system": system, "cpu": cpu, "cpu_features": features}
