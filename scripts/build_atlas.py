"""Measure past releases, and add them to the version atlas: ``python scripts/build_atlas.py [BACKEND[==VERSION] ...]``.

Each release gets a throwaway environment, from PyPI through uv or from conda-forge through micromamba.
Releases that the file has are kept, so an interrupted run goes on where it stopped.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from doctor import files
from matrix import atlas, stack
from matrix.catalog import Catalog


class Release(NamedTuple):
    backend: str
    version: str
    python: str = "3.11"
    source: str = "PyPI"
    numpy: str = "numpy"


def _each(backend: str, versions: str, **how: str) -> list[Release]:
    return [Release(backend, version, **how) for version in versions.split()]


RELEASES = [
    *_each("onnxruntime", "1.14.1", python="3.10", numpy="numpy<2"),
    *_each("onnxruntime", "1.15.1 1.16.3 1.17.3 1.18.1", numpy="numpy<2"),
    *_each("onnxruntime", "1.19.2 1.20.1 1.21.1 1.22.1 1.23.2 1.24.4 1.25.1 1.26.0 1.27.0 1.28.0 1.29.0 1.30.0"),
    *_each("onnxruntime", "1.31.1 1.32.0"),
    *_each("torch", "2.0.0 2.1.2", source="conda-forge", numpy="numpy<2"),
    *_each("torch", "2.2.2", numpy="numpy<2"),  # conda-forge has no 2.2
    *_each("torch", "2.3.1 2.4.1 2.5.1 2.6.0 2.7.1 2.8.0 2.9.1 2.10.0 2.12.1 2.13.0", source="conda-forge"),
    *_each("torch", "2.14.1", python="3.13", source="conda-forge"),
    *_each("torch", "2.15.0 2.16.0", python="3.15"),
    *_each("openvino", "2023.0.1 2023.3.0 2024.2.0 2024.6.0", numpy="numpy<2"),
    *_each("openvino", "2025.1.0 2025.4.1 2026.2.1 2026.5.1"),
]
_UV = [sys.executable, "-m", "uv", "--quiet", "--no-cache"]
_LOADS = """
import os, sys, onnxruntime
for path in sys.argv[1:]:
    try:
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        print(os.path.basename(path))
    except Exception:
        pass
"""


class Measured(NamedTuple):
    facts: dict[str, Any]
    #: A letter for each dtype and op.
    cells: dict[tuple[str, str], str]


Table = dict[str, dict[str, Measured]]


def _run(*command: object, **variables: str) -> str:
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", **variables}
    return subprocess.run(
        list(map(str, command)), env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def install(release: Release, folder: Path, downloads: str) -> None:
    if release.source == "conda-forge":
        wanted = (f"python={release.python}", f"pytorch={release.version}=cpu_mkl*", release.numpy)
        channel = ("--override-channels", "-c", "conda-forge")
        _run("micromamba", "create", "-qy", "-p", folder, *channel, *wanted, MAMBA_ROOT_PREFIX=downloads)
    else:
        _run(*_UV, "venv", "--no-project", "--python", release.python, folder)
        _run(*_UV, "pip", "install", "--python", folder, f"{release.backend}=={release.version}", release.numpy)


def run_matrix(backend: str, python: object, *filters: str) -> dict[str, Any]:
    flags = ("--backend", backend, "--device", atlas.DEVICE, "--python", python, "--jobs", 1, "--no-cache", "--json")
    command = [sys.executable, "-m", "doctor", "matrix", *map(str, flags), *filters]
    return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout))


def cells_of(report: dict[str, Any]) -> dict[tuple[str, str], str]:
    """Scenarios are left out: they depend on several packages, and not on one release."""
    catalog = Catalog(use_cache=False)
    return {
        (cell["dtype"], cell["op"]): atlas.LETTERS[cell["status"]]
        for cell in report["cells"]
        if cell["status"] in atlas.LETTERS and not catalog.is_scenario(cell["op"])
    }


def onnx_limits(python: object) -> dict[str, int]:
    """The highest IR version and opset with which ONNX Runtime opens a model."""
    one, other = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "limits", [one], [other])
    tries = {f"ir-{number}": (number, 13) for number in range(7, onnx.IR_VERSION + 2)}
    tries |= {f"opset-{number}": (7, number) for number in range(13, onnx.defs.onnx_opset_version() + 2)}
    with tempfile.TemporaryDirectory() as folder:
        for name, (ir, opset) in tries.items():
            model = onnx.helper.make_model(graph, ir_version=ir, opset_imports=[onnx.helper.make_opsetid("", opset)])
            Path(folder, name).write_bytes(model.SerializeToString())
        loaded = _run(python, "-c", _LOADS, *(Path(folder, name) for name in tries)).split()
    return {kind: int(number) for kind, number in (name.split("-") for name in loaded if name in tries)}


def takes_numpy_2(release: Release, folder: Path) -> bool:
    """This changes the environment, so it comes last."""
    _run(*_UV, "pip", "install", "--python", folder, "numpy>=2")
    report = run_matrix(release.backend, folder, "--op", "add", "--dtype", "float32")
    return [cell["status"] for cell in report["cells"]] == ["ok"]


def measure(release: Release, downloads: str, reports: Path | None) -> Measured:
    with tempfile.TemporaryDirectory(prefix="atlas-") as temporary:
        folder = Path(temporary, "stack")
        install(release, folder, downloads)
        report = run_matrix(release.backend, folder)
        if reports:
            (reports / f"{release.backend}-{release.version}.json").write_text(json.dumps(report), "utf-8")
        found, cells = report["environment"]["backends"][release.backend], cells_of(report)
        if not cells or atlas.parse_version(found["version"]) != atlas.parse_version(release.version):
            raise ValueError(found["problem"] or f"version {found['version']} gave {len(cells)} results")
        facts: dict[str, Any] = {"source": release.source, "python": release.python}
        if release.backend == "onnxruntime":
            facts |= onnx_limits(report["environment"]["executable"]) | {"numpy2": takes_numpy_2(release, folder)}
        return Measured(facts, cells)


def this_machine() -> dict[str, str]:
    found = stack.examine()
    known = ("avx2", "f16c", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "avx512_fp16", "amx_bf16", "bf16")
    features = " ".join(name for name in known if name in found.cpu_features.split())
    return {"system": f"{platform.system()} {platform.machine()}", "cpu": found.cpu, "features": features}


def packed(releases: dict[str, Measured]) -> dict[str, Any]:
    """Ops with one history share a line."""
    names = sorted(releases, key=atlas.parse_version)
    cells: dict[str, dict[str, str]] = {}
    for dtype, op in sorted({key for found in releases.values() for key in found.cells}):
        history = "".join(releases[name].cells.get((dtype, op), atlas.UNKNOWN) for name in names)
        rows = cells.setdefault(dtype, {})
        rows[history] = f"{rows.get(history, '')} {op}".strip()
    return {"releases": {name: releases[name].facts for name in names}, "cells": cells}


def unpacked(backend: dict[str, Any]) -> dict[str, Measured]:
    rows = [(dtype, *row) for dtype, histories in backend["cells"].items() for row in histories.items()]
    return {
        name: Measured(facts, {(dtype, op): history[column] for dtype, history, ops in rows for op in ops.split()})
        for column, (name, facts) in enumerate(backend["releases"].items())
    }


def load(path: Path) -> Table:
    if not path.exists():
        return {}
    data = json.loads(path.read_text("utf-8"))
    if data["machine"] != this_machine():
        sys.exit(f"{path} was measured on another machine ({data['machine']['cpu']}). Delete it to start again.")
    return {name: unpacked(backend) for name, backend in data["backends"].items()}


def save(table: Table, path: Path) -> None:
    data = {"machine": this_machine(), "backends": {name: packed(table[name]) for name in sorted(table)}}
    files.write_text(str(path), json.dumps(data, indent=0) + "\n")


def chosen(names: Sequence[str]) -> list[Release]:
    spellings = {release: (release.backend, f"{release.backend}=={release.version}") for release in RELEASES}
    if unknown := set(names) - {name for pair in spellings.values() for name in pair}:
        sys.exit(f"{unknown.pop()} is not in RELEASES")
    return [release for name in names for release in RELEASES if name in spellings[release]] or RELEASES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", metavar="BACKEND[==VERSION]")
    parser.add_argument("--output", type=Path, default=Path(atlas.PATH), help="the atlas to add to")
    parser.add_argument("--reports", type=Path, help="a folder in which to keep each release's whole report")
    parser.add_argument("--again", action="store_true", help="also measure releases that the atlas has")
    options = parser.parse_args()
    table, failed = load(options.output), False
    with tempfile.TemporaryDirectory(prefix="atlas-") as downloads:
        for release in chosen(options.releases):
            if release.version in table.get(release.backend, {}) and not options.again:
                continue
            try:
                found = measure(release, downloads, options.reports)
            except (OSError, ValueError, subprocess.CalledProcessError) as error:
                print(f"{release.backend} {release.version} was not measured: {error}", file=sys.stderr)
                failed = True
                continue
            table.setdefault(release.backend, {})[release.version] = found
            save(table, options.output)
            print(f"{release.backend} {release.version}: {len(found.cells)} cells", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
