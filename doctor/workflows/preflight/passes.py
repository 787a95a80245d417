"""What one pass of a live model showed, as findings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from doctor.diagnosis.faults import fold_pass
from doctor.report import Finding, Severity
from doctor.wording import place, some
from probes import dtypes

if TYPE_CHECKING:
    from probes.backends.torch.dry_run import DryRun


def _stuck_on_meta(found: DryRun) -> list[Finding]:
    places = {device for _, device in (*found.inputs.values(), *found.weights)}
    if "meta" not in places or found.device == "meta" or any(fault.kind == "device-mismatch" for fault in found.faults):
        return []
    cause = f"Tensors on meta hold no values, so they cannot be moved to {place(found.device)}."
    title = "The model or an input is on the meta device"
    return [Finding("device-mismatch", Severity.ERROR, title, cause, "Load real values.")]


def findings_of(found: DryRun) -> list[Finding]:
    inputs = some((f"{name} {dtype} on {device}" for name, (dtype, device) in found.inputs.items()), 5)
    weights = ", ".join(f"{dtype} on {device}" for dtype, device in found.weights)
    met = [fault._replace(target=f"torch on {place(found.device)}") for fault in found.faults]
    return fold_pass(met, f"Inputs: {inputs or 'none'}. Weights: {weights or 'none'}.") + _stuck_on_meta(found)


def with_accuracy(model: object, example: object, found: DryRun) -> tuple[DryRun, str]:
    """A 16-bit pass with no fault is held against float32. The text says why it was not."""
    from doctor.evaluation.criteria import DEFAULT
    from probes.backends.torch import accuracy

    if found.faults or found.dtype not in dtypes.HALVES or found.device == "meta":
        return found, ""
    lost, why_not = accuracy.lost_in(model, example, found.dtype, found.device, DEFAULT.miss, DEFAULT.snr_db)
    return found._replace(faults=lost), why_not and f"Accuracy was not checked: {why_not}."
