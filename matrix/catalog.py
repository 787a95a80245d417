"""The ops that optdoctor knows. Reading the records needs numpy, so their summary is remembered."""

from typing import Any

from matrix.cache import CacheFile, code_key
from probes.api.outcome import Cell


class Catalog:
    def __init__(self, use_cache: bool = True) -> None:
        """The summary holds no verdict, so it is read even when nothing may be stored."""
        remembered = CacheFile(f"catalog-{code_key()}")
        if not remembered.stored:
            from probes.catalog import describe

            remembered.added = describe()
            if use_cache:
                remembered.save()
        self.ops: dict[str, dict[str, Any]] = remembered.get("ops")
        self.core: list[str] = remembered.get("core")
        self.essential: list[str] = remembered.get("essential")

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
