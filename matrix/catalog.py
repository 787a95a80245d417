"""The ops that optdoctor knows. Reading the records needs numpy, so their summary is remembered."""

from functools import cached_property
from importlib import import_module
from typing import Any

from matrix.cache import CacheFile, code_key
from matrix.errors import UsageError
from probes import dtypes, plugins
from probes.api.faults import SourceLine
from probes.api.outcome import Cell
from probes.backends import BACKENDS
from probes.modes import AUTOCAST, BACKWARD, EDGES


def _remembered(job: str, use_cache: bool) -> dict[str, Any]:
    """What that function of ``probes.catalog`` gives. It holds no verdict, so it is read even if none is stored."""
    file = CacheFile(f"catalog-{job}-{code_key()}")
    if not file.stored:
        file.added = getattr(import_module("probes.catalog"), job)()
        if use_cache:
            file.save()
    return file.stored or file.added


class Catalog:
    def __init__(self, use_cache: bool = True) -> None:
        self._use_cache, summary = use_cache, _remembered("describe", use_cache)
        self.ops: dict[str, dict[str, Any]] = summary["ops"]
        self.core: list[str] = summary["core"]
        self.essential: list[str] = summary["essential"]
        if plugins.MISTAKES:
            raise UsageError(plugins.MISTAKES[0])

    def extend(self, entries: dict[str, dict[str, Any]]) -> None:
        """With the ops that a user added. Those from a file are core ops for that user."""
        for name, entry in entries.items():
            if name in self.ops:
                raise UsageError(f"{SourceLine(*entry['where']).place}: optdoctor has an op called '{name}' already")
        self.ops.update(entries)
        self.core = [*self.core, *(name for name, entry in entries.items() if not entry["source"].folder)]

    def source(self, op: str) -> plugins.Source | None:
        return self.ops[op].get("source")

    def where(self, op: str) -> list[SourceLine]:
        """The line that defines it, if a user added it."""
        return [SourceLine(*self.ops[op]["where"])] if self.source(op) else []

    def cache_key(self, cell: Cell) -> str:
        return f"{cell.id} {self.ops[cell.op]['code_key']}" if self.source(cell.op) else cell.id

    @cached_property
    def _differentiable(self) -> list[str]:
        own = _remembered("differentiable", self._use_cache)["ops"]
        return [*own, *(op for op, entry in self.ops.items() if entry.get("has_gradient"))]

    def _has_mode(self, cell: Cell) -> bool:
        if cell.mode not in BACKENDS[cell.backend].modes or self.is_scenario(cell.op) or cell.dtype not in dtypes.ALL:
            return False
        if cell.mode == BACKWARD:
            return cell.dtype in dtypes.FLOATS and cell.op in self._differentiable
        if cell.mode == AUTOCAST:
            return cell.dtype in dtypes.HALVES
        return cell.mode == EDGES or not self.is_quantized(cell)

    def support(self, op: str, backend: str) -> dict[str, Any]:
        """The op's ``dtypes`` and ``variants`` on a backend; both empty if it has no form there."""
        return dict(self.ops[op]["backends"].get(backend) or {"dtypes": (), "variants": {}})

    def has(self, cell: Cell) -> bool:
        support = self.support(cell.op, cell.backend)
        exists = cell.dtype in support["dtypes"] and cell.device in (support.get("devices") or [cell.device])
        return exists and (not cell.mode or self._has_mode(cell))

    def family(self, op: str) -> str:
        return str(self.ops[op]["family"])

    def is_scenario(self, op: str) -> bool:
        return self.family(op) == "scenario"

    def lacks_cpu_kernel(self, cell: Cell) -> bool:
        """By design, so that a healthy install refuses it."""
        return cell.device == "cpu" and self.ops[cell.op].get("needs_gpu", False)

    def is_quantized(self, cell: Cell) -> bool:
        return cell.dtype == "int8" and self.ops[cell.op]["quantized"]
