"""From the environment and the cells to causes and fixes. A finding is one function in ``RULES``."""

from collections.abc import Callable, Iterator, Sequence

from doctor.diagnosis import cells, devices, installs
from doctor.diagnosis.evidence import Evidence
from doctor.report import Finding
from matrix.catalog import Catalog
from matrix.environment import Environment
from probes.api.outcome import Outcome

Rule = Callable[[Evidence], Iterator[Finding]]
#: These need nothing but the cells, so they also serve a machine that is not here.
CELL_RULES = (
    cells.our_bugs,
    cells.suspect_probes,
    cells.crashes,
    cells.wrong_results,
    cells.missing_kernels,
    cells.scenarios,
    cells.emulation,
)
RULES = (
    installs.broken_backends,
    installs.clashing_wheels,
    devices.torch_without_the_gpu,
    devices.devices_that_do_not_load,
    *CELL_RULES,
    devices.lowered_default_precision,
    installs.missing_backends,
)


def diagnose(
    environment: Environment, outcomes: Sequence[Outcome], catalog: Catalog, rules: Sequence[Rule] = RULES
) -> list[Finding]:
    evidence = Evidence(environment, outcomes, catalog)
    findings = [finding for rule in rules for finding in rule(evidence)]
    suspect = {cell for finding in findings if finding.id == "probe-suspect" for cell in finding.evidence}
    # No backend is blamed where only a suspect probe shows it.
    return [one for one in findings if one.id not in ("op-wrong", "op-unsupported") or set(one.evidence) - suspect]
