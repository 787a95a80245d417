"""The findings about items of data."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

import numpy as np

from doctor.diagnosis.catalogue import DATA_FAULTS
from doctor.report import Finding, Severity
from doctor.wording import count, gist, listed
from probes.api.models import TensorSpec
from probes.calibration.items import DataFault, ItemFaults
from probes.calibration.values import DataFaults, Values

_MOST_NAMED = 40
_SHORTEST_RUN = 11

EMPTY = Finding(
    "data-empty",
    Severity.ERROR,
    "The data is empty",
    "It gave no item, so there is nothing to calibrate on.",
    "Check its path and its filters. A DataLoader with drop_last=True is empty if it has less than one batch.",
)


def numbered(indices: Sequence[int]) -> str:
    """``items 2, 5 and 20 to 80``."""
    parts: list[str] = []
    for _, pairs in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        run = [str(index) for _, index in pairs]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) >= _SHORTEST_RUN else run
    if parts[_MOST_NAMED:]:
        parts[_MOST_NAMED:] = [f"more, {count(len(indices), 'item')} in all"]
    return f"{'items' if len(indices) > 1 else 'item'} {listed(parts)}"


def _finding(fault: DataFault) -> Finding:
    entry = DATA_FAULTS[fault.kind]
    examples = [f"Item {index}: {gist(detail, 300)}" for detail, index in fault.examples.items()]
    entry = entry._replace(command=fault.command, fix=entry.fix if fault.command else f"{entry.fix[:-1]}.")
    finding = entry.finding(fault.kind, {"items": numbered(fault.indices)}, examples)
    return finding._replace(nodes=fault.inputs, evidence=[f"item {index}" for index in fault.indices])


def findings_of(faults: DataFaults) -> list[Finding]:
    found = [_finding(fault) for kind in DATA_FAULTS for fault in faults.by_kind if fault.kind == kind]
    if faults.identical_items:
        cause = f"All {count(faults.identical_items, 'item')} are the same, so they show no more than one does."
        entry = DATA_FAULTS["data-constant"]._replace(title="The data is constant", cause=cause)
        found.append(entry.finding("data-constant", {}))
    return found


def findings_of_calls(calls: Iterable[Mapping[str, np.ndarray]], specs: Sequence[TensorSpec]) -> list[Finding]:
    """For calls that fit the model. An error must stop the work, and a warning only seems wrong."""
    values, index = Values(specs, ItemFaults()), -1
    for index, call in enumerate(calls):
        values.add(index, call)
    return findings_of(values.faults()) if index >= 0 else [EMPTY]
