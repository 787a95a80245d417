"""Write a table that ``--for NAME`` reads: ``python -m scripts.build_machines NAME [--report FILE.json]``.

With a report of the whole matrix from such a machine, its cells are taken. Without one, the libraries' own tables are
read. For an NVIDIA GPU that needs ``--onnxruntime-gpu PYTHON``, an interpreter with that wheel.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

from doctor import files
from doctor.reports import machines
from doctor.wording import gist
from matrix import target_machine
from matrix.catalog import Catalog
from matrix.fallbacks import with_fallbacks
from matrix.selection import Filters, Selection
from matrix.session import Session
from probes.api.backend import Device
from probes.api.jobs import answer
from probes.api.outcome import Basis, Cell, Outcome, Status
from probes.backends.coreml import targets
from probes.backends.onnxruntime import CUDA
from probes.modes import BACKWARD, FORWARD
from probes.runtime import loading
from probes.runtime.cells import run_cell
from probes.runtime.gpus import AMPERE


class Kind(NamedTuple):
    """A kind of machine, and the names that stand for it."""

    title: str
    names: str
    device: str = "cpu"
    #: An NVIDIA card's compute capability, and a Core ML target's iOS release.
    capability: tuple[int, int] = (0, 0)
    oldest_os: int = 0


_SINCE_AMPERE = "a10 a10g a100 l4 l40s h100 h200 b200 rtx3090 rtx4090 rtx5090"
KINDS = {
    "cuda": Kind("an NVIDIA GPU from Ampere on", f"cuda {_SINCE_AMPERE}", "cuda", (8, 0)),
    "t4": Kind("an NVIDIA GPU before Ampere", "t4 v100 rtx2080", "cuda", (7, 0)),
    "mps": Kind("the GPU of a Mac", "mps", "mps"),
    "arm64": Kind("Linux on a Neoverse N1, emulated by QEMU", "arm64 aarch64"),
    "avx2": Kind("an x86-64 CPU with AVX2 and no VNNI", "avx2"),
    **{
        f"ios{number}": Kind(
            f"Core ML on {targets.title(number)}", f"ios{number} macos{release.macos}", oldest_os=number
        )
        for number, release in targets.RELEASES.items()
        if number >= targets.PROGRAMS
    },
}
KINDS["ios17"] = KINDS["ios17"]._replace(names=f"{KINDS['ios17'].names} coreml")


class Table(NamedTuple):
    basis: Basis
    source: str
    #: By backend: the fields of its ``BackendInfo``.
    backends: Mapping[str, Mapping[str, Any]]
    outcomes: Sequence[Outcome]


def _backend(version: str, *devices: Device, **build: str) -> dict[str, Any]:
    return {"installed": True, "version": version, "devices": [one._asdict() for one in devices], "build": build}


def from_report(kind: Kind, path: str) -> Table:
    machine = machines.named(path, Catalog())
    selection = Selection(machine.catalog, Filters(devices=[kind.device], modes=["*"]))
    outcomes = [
        one for one in machine.run(selection) if machine.known(one.cell) is not None and one.cell.backend != "coreml"
    ]
    backends = {
        name: _backend(info.version, *(one for one in info.devices if one.name == kind.device))
        for name in dict.fromkeys(one.cell.backend for one in outcomes)
        for info in [machine.backend(name)]
    }
    return Table(Basis.REPORTED, f"{kind.title}, {machine.source}", backends, outcomes)


def _on_this_cpu(session: Session, backend: str) -> dict[Cell, Outcome]:
    filters = Filters([backend], ["cpu"], modes=[FORWARD, BACKWARD])
    outcomes = session.run(Selection(session.catalog, filters))
    return {one.cell: one for one in outcomes if not session.catalog.is_scenario(one.cell.op)}


def _with_declared_fallbacks(
    found: Iterable[Outcome], on_cpu: Mapping[Cell, Outcome], catalog: Catalog
) -> list[Outcome]:
    """One that stays on the device comes first."""
    declared = {one.cell: one for one in found}

    def with_those_in(known: Mapping[Cell, Outcome]) -> list[Outcome]:
        def look_up(cells: list[Cell]) -> list[Outcome]:
            return [known.get(cell, Outcome(cell, Status.SKIPPED)) for cell in cells]

        return with_fallbacks(list(declared.values()), catalog, look_up)

    pairs = zip(with_those_in(declared), with_those_in({**on_cpu, **declared}), strict=True)
    best = [(one, one.fallback or other.fallback) for one, other in pairs]
    return [replace(one, fallback=fallback and fallback._replace(verified=False)) for one, fallback in best]


def _without(dtype: str, why: str, found: Iterable[Outcome], on_cpu: Iterable[Cell], device: str) -> list[Outcome]:
    lacking = [
        Outcome(cell._replace(device=device), Status.UNSUPPORTED, "run", why) for cell in on_cpu if cell.dtype == dtype
    ]
    return [*(one for one in found if one.cell.dtype != dtype), *lacking]


def declared_for_cuda(kind: Kind, session: Session, python: str) -> Table:
    from scripts.machines import onnxruntime_kernels, torch_tables

    catalog, in_torch, in_runtime = (
        session.catalog,
        _on_this_cpu(session, "torch"),
        _on_this_cpu(session, "onnxruntime"),
    )
    version, kernels = onnxruntime_kernels.registry(python)
    found = [
        *torch_tables.for_cuda(in_torch, catalog, kind.capability),
        *onnxruntime_kernels.for_cuda(in_runtime, catalog, kernels),
    ]
    on_cpu = {**in_torch, **in_runtime}
    if kind.capability[0] < AMPERE:
        why = "a card before Ampere has no bfloat16, though torch may emulate some of it"
        found = _without("bfloat16", why, found, on_cpu, "cuda")
    torch_version = session.backend("torch").version.partition("+")[0]
    tables = f"the test tables of torch {torch_version} and the kernel registry of ONNX Runtime {version}"
    source = f"{kind.title}, as {tables} declare it"
    backends = {
        "torch": _backend(torch_version, Device("cuda")),
        "onnxruntime": _backend(version, Device("cuda", CUDA)),
    }
    return Table(Basis.DECLARED, source, backends, _with_declared_fallbacks(found, on_cpu, catalog))


def declared_for_mps(kind: Kind, session: Session) -> Table:
    from scripts.machines import torch_tables

    on_cpu, version = _on_this_cpu(session, "torch"), session.backend("torch").version.partition("+")[0]
    found = _without("float64", "MPS has no float64", torch_tables.for_mps(on_cpu, session.catalog), on_cpu, "mps")
    source = f"{kind.title}, as the tables of torch {version} declare it"
    outcomes = _with_declared_fallbacks(found, on_cpu, session.catalog)
    return Table(Basis.DECLARED, source, {"torch": _backend(version, Device("mps"))}, outcomes)


def _converted(cells: list[Cell]) -> list[Outcome]:
    replies = [(cell, answer(partial(run_cell, cell))) for cell in cells]
    return [
        one.result() if not one.error else Outcome(cell, one.error.status, one.error.stage, one.error.message)
        for cell, one in replies
    ]


def declared_for_coreml(kind: Kind, session: Session) -> Table:
    """The converter refuses an op that the target's own registry lacks."""
    loading.load("coreml")
    from probes.backends.coreml import ops

    cells, version = (
        Selection(session.catalog, Filters(["coreml"])).cells("coreml", ["cpu"]),
        session.backend("coreml").version,
    )
    target = getattr(sys.modules["coremltools"].target, f"iOS{kind.oldest_os}")
    with mock.patch.object(ops, "usual_target", lambda: target):
        outcomes = with_fallbacks(_converted(cells), session.catalog, _converted)
    backends = {"coreml": _backend(version, Device("cpu"), target=str(kind.oldest_os))}
    return Table(Basis.DECLARED, f"{kind.title}, as coremltools {version} converts for it", backends, outcomes)


def rows_of(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """Cells with one result share a row."""
    ops: dict[tuple[str, str], list[str]] = {}
    for one in outcomes:
        result = {"status": one.status, "stage": one.stage, "message": gist(one.message), "runs_as": one.runs_as}
        fallback = one.fallback and {"summary": one.fallback.summary, "verified": one.fallback.verified}
        fields = {name: value for name, value in {**result, "fallback": fallback}.items() if value}
        ops.setdefault((json.dumps(fields), "/".join(one.cell[:3])), []).append(one.cell.label)
    paths: dict[tuple[str, str], list[str]] = {}
    for (stored, path), names in ops.items():
        paths.setdefault((stored, " ".join(names)), []).append(path)
    return [{"paths": " ".join(own), "ops": names, **json.loads(stored)} for (stored, names), own in paths.items()]


def write(name: str, table: Table) -> None:
    kind = KINDS[name]
    environment = {"python": "", "system": "", "cpu": kind.title, "gpus": [], "backends": table.backends}
    head = {"names": kind.names.split(), "basis": table.basis, "source": table.source, "environment": environment}
    rows = ",\n".join(map(json.dumps, rows_of(table.outcomes)))
    files.write_text(str(target_machine.FOLDER / f"{name}.json"), f'{json.dumps(head)[:-1]}, "rows": [\n{rows}\n]}}\n')


def _reader(kind: Kind, python: str | None) -> Callable[[Session], Table]:
    if kind.oldest_os:
        return partial(declared_for_coreml, kind)
    if kind.device == "mps":
        return partial(declared_for_mps, kind)
    if kind.device == "cuda" and python:
        return partial(declared_for_cuda, kind, python=python)
    sys.exit("name --report, or --onnxruntime-gpu" if kind.device == "cuda" else "a CPU is measured: name --report")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=KINDS)
    parser.add_argument("--report", metavar="FILE.json")
    parser.add_argument("--onnxruntime-gpu", metavar="PYTHON")
    options = parser.parse_args()
    kind = KINDS[options.name]
    with Session() as session:
        table = from_report(kind, options.report) if options.report else _reader(kind, options.onnxruntime_gpu)(session)
    write(options.name, table)
    print(f"{options.name}: {len(table.outcomes):,} cells")


if __name__ == "__main__":
    main()
