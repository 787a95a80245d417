"""``@pytest.mark.requires_ops``: skip a test where a cell that it needs does not work."""

from __future__ import annotations

import pytest

from doctor.privacy import scrubber
from doctor.pytest_plugin.session import session_of
from doctor.wording import gist
from matrix.errors import UsageError
from matrix.selection import named_cell
from matrix.session import Session
from probes.api.outcome import Outcome, Status


def reason(outcome: Outcome) -> str:
    fallback = f" Fallback: {outcome.fallback.summary}." if outcome.fallback and outcome.fallback.verified else ""
    return scrubber()(f"{outcome.cell.id} is {outcome.status}: {gist(outcome.message).rstrip('.')}.{fallback}")


def _unmet(
    doctor_session: Session,
    *ops: str,
    dtype: object = "float32",
    backend: str = "torch",
    device: object = "cpu",
    native: bool = False,
) -> list[Outcome]:
    if not ops:
        raise UsageError("name at least one op")
    outcomes = doctor_session.outcomes([named_cell(doctor_session.catalog, backend, device, dtype, op) for op in ops])
    return [outcome for outcome in outcomes if not outcome.works(native)]


def enforce(item: pytest.Item, marker: pytest.Mark) -> None:
    """A misspelt name fails the test: skipped for ever, it would never be noticed."""
    arguments = {"native": item.config.getoption("doctor_native"), **marker.kwargs}
    try:
        unmet = _unmet(session_of(item.config), *marker.args, **arguments)
    except (UsageError, TypeError) as error:
        raise pytest.fail.Exception(f"requires_ops: {str(error).removeprefix('_unmet() ')}", pytrace=False) from None
    if bugs := [outcome for outcome in unmet if outcome.status == Status.ERROR]:
        pytest.fail(f"requires_ops: a bug in optdoctor: {bugs[0].message}", pytrace=False)
    if unmet:
        # As a mark, the skip is reported at the test and not at this line.
        item.add_marker(pytest.mark.skip(reason=" ".join(map(reason, unmet))))
