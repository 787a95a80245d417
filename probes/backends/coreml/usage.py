"""The lines that load a package, and the settings that ``standalone`` takes."""

from __future__ import annotations

from typing import Any

from probes.backends.spec import Device
from probes.backends.usage import literal


def code(path: str, device: Device, dtype: str, version: str) -> str:
    imports, where = literal(path)
    return (
        f"{imports}import coremltools as ct\nmodel = ct.models.MLModel({where}, compute_units=ct.ComputeUnit.CPU_ONLY)"
    )


def settings(device: Device, dtype: str, threads: int, inputs: Any, **_: Any) -> dict[str, Any]:
    """Core ML chooses its own threads."""
    return {"compute_units": "CPU_ONLY", "inputs": inputs}
