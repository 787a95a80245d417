"""What an interpreter has installed, found without importing any of it, and what it runs on.

Every run starts with this, so it uses only modules that cost nothing to import.
"""

from __future__ import annotations

import os
import sys

from probes import processor
from probes.protocol import MARK


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{path} {status.st_size} {status.st_mtime_ns}"


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _location(module: str) -> str:
    for finder in sys.meta_path:
        spec = finder.find_spec(module, None) if hasattr(finder, "find_spec") else None
        if spec is not None:
            return spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return ""


def _scan() -> tuple[dict[str, str], list[str]]:
    """The distributions' versions, and a stamp of each thing that an install would touch."""
    packages: dict[str, str] = {}
    stamps = []
    for folder in sys.path:
        for entry in _listing(folder):
            stem, _, kind = entry.rpartition(".")
            if kind in ("dist-info", "egg-info"):
                name, _, version = stem.partition("-")
                packages.setdefault(name.lower().replace("_", "-"), version.partition("-")[0])
            if kind in ("dist-info", "egg-info", "pth", "egg-link"):
                stamps.append(_stamp(os.path.join(folder, entry)))
    return packages, stamps


def main() -> None:
    packages, stamps = _scan()
    locations = {module: _location(module) for module in (*sys.argv[2:], "sitecustomize", "usercustomize")}
    for location in filter(None, locations.values()):
        stamps.append(_stamp(location))
        if location.endswith("__init__.py"):  # an in-place build replaces files beside it
            folder = os.path.dirname(location)
            files = [name for name in _listing(folder) if "." in name]
            stamps.extend(_stamp(os.path.join(folder, name)) for name in files)
    found = {
        "python": ".".join(map(str, sys.version_info[:3])),
        "executable": sys.executable,
        "platform": sys.platform,
        "packages": packages,
        "modules": [module for module, location in locations.items() if location],
        "stamps": [sys.version, *sys.path, *stamps],
        **processor.describe(),
    }
    sys.stdout.buffer.write(b"\n" + MARK + ascii(found).encode() + b"\n")
