"""What a rule looks at."""

from collections.abc import Sequence
from typing import NamedTuple

from doctor.wording import pip
from matrix.catalog import Catalog
from matrix.environment import Environment
from probes.api.outcome import Outcome, Status


class Evidence(NamedTuple):
    environment: Environment
    outcomes: Sequence[Outcome]
    catalog: Catalog

    def pip(self, *commands: str) -> str:
        return "\n".join(pip(self.environment, arguments) for arguments in commands)

    def ops_with(self, *statuses: Status) -> dict[tuple[str, str], list[Outcome]]:
        """The op cells with these statuses, by backend and device."""
        groups: dict[tuple[str, str], list[Outcome]] = {}
        for outcome in self.outcomes:
            if outcome.status in statuses and not self.catalog.is_scenario(outcome.cell.op):
                groups.setdefault(outcome.cell[:2], []).append(outcome)
        return groups

    def importance(self, outcome: Outcome) -> tuple[bool, int]:
        """Sorts first the cells that most models would meet."""
        essential = self.catalog.essential
        rank = essential.index(outcome.cell.op) if outcome.cell.op in essential else len(essential)
        return outcome.cell.dtype not in ("float32", "float16"), rank

    def hits_most_models(self, outcomes: Sequence[Outcome]) -> bool:
        usual = [outcome.cell for outcome in outcomes if outcome.cell.dtype in ("float32", "float16")]
        return any(cell.op in self.catalog.essential for cell in usual)
