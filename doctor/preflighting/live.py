"""What the calls that take a torch module check first: the module, the dtype and the device."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from doctor.preflighting.cells import absence
from doctor.report import Finding
from matrix.errors import UsageError, suggestion
from matrix.lab import Lab, Settings
from probes import dtypes
from probes.backends import BACKENDS
from probes.stages import Stopped


def is_module(model: object) -> bool:
    """Who holds a module has imported torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def rehearsal_of(model: object, example_inputs: object, caller: str) -> Any:
    """The module of ``probes`` that runs it."""
    if not is_module(model):
        hint = " For a file or a hub id, run `doctor check`." * isinstance(model, str)
        raise UsageError(f"{caller} takes a torch.nn.Module, and got a {type(model).__name__}.{hint}")
    if example_inputs is None:
        raise UsageError(f"{caller} needs example inputs: a tensor, a tuple of arguments or a dict of keywords.")
    return import_module("probes.backends.torch.rehearsal")


def float_dtype(dtype: object) -> str:
    name = dtypes.canonical(dtype)
    if name not in dtypes.FLOATS:
        hint = "" if name in dtypes.ALL else suggestion(name, dtypes.FLOATS)
        raise UsageError(
            f"'{dtype}' is no dtype to run a torch model in. {hint or 'Known: ' + ', '.join(dtypes.FLOATS) + '.'}"
        )
    return name


def device_name(device: object) -> str | None:
    """As in torch, a number is a GPU's."""
    if isinstance(device, int):
        return f"cuda:{device}"
    return None if device is None else str(device).strip().lower()


def device_findings(rehearsal: Any, device: str) -> list[Finding]:
    """Why torch cannot use the device, if it cannot."""
    try:
        problem = rehearsal.why_unavailable(device)
    except Stopped:
        known = BACKENDS["torch"].devices
        hint = suggestion(device, known, f"Known: {', '.join(known)}.")
        raise UsageError(f"torch knows no device '{device}'. {hint}") from None
    if not problem:
        return []
    with Lab(Settings(jobs=1)) as lab:
        return absence(lab, "torch", device, problem)
