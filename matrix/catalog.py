"""The ops that optdoctor knows. Reading the records needs numpy, so their summary is remembered."""

from __future__ import annotations

from typing import Any

from matrix.cache import Shelf, code_key
from probes.outcome import Cell


class Catalog:
    def __init__(self, use_cache: bool = True) -> None:
        """The summary holds no verdict, so it is read even when nothing may be stored."""
        shelf = Shelf(f"catalog-{code_key()}")
        if not shelf.stored:
            from probes.catalog import describe

            shelf.added = describe()
            if use_cache:
                shelf.save()
        self.ops: dict[str, dict[str, Any]] = shelf.get("ops")
        self.core: list[str] = shelf.get("core")
        self.essential: list[str] = shelf.get("essential")

    def support(self, op: str, backend: str) -> dict[str, Any]:
        """The op's ``dtypes`` and ``variants`` on a backend; both empty if it has no form there."""
        return dict(self.ops[op]["backends"].get(backend) or {"dtypes": (), "variants": {}})

    def has(self, cell: Cell) -> bool:
        support = self.support(cell.op, cell.backend)
        return cell.dtype in support["dtypes"] and cell.device in (support.get("devices") or [cell.device])

    def family(self, op: str) -> str:
        return str(self.ops[op]["family"])

    def is_scenario(self, op: str) -> bool:
        return self.family(op) == "scenario"

    def is_quantized(self, cell: Cell) -> bool:
        return cell.dtype == "int8" and self.ops[cell.op]["quantized"]
