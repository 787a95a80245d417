"""What the calls that take a torch module check first: the module, the dtype and the device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from doctor.models.spec import is_module
from doctor.report import Finding
from doctor.workflows.preflight.cells import absence
from matrix.errors import UsageError, suggestion
from matrix.session import Session, Settings
from probes import dtypes
from probes.api.errors import BackendError
from probes.backends import BACKENDS
from probes.backends.torch import BACKEND as TORCH

if TYPE_CHECKING:
    from probes.backends.torch.dry_run import TrainingOptions


def ensure_module(model: object, example_inputs: object, caller: str) -> None:
    if not is_module(model):
        hint = " For a file or a hub id, run `doctor check`." if isinstance(model, str) else ""
        raise UsageError(f"{caller} takes a torch.nn.Module, and got a {type(model).__name__}.{hint}")
    if example_inputs is None:
        raise UsageError(f"{caller} needs example inputs: a tensor, a tuple of arguments or a dict of keywords.")


def float_dtype(dtype: object) -> str:
    name = dtypes.canonical(dtype)
    if name not in dtypes.FLOATS:
        hint = "" if name in dtypes.ALL else suggestion(name, dtypes.FLOATS)
        hint = hint or f"Known: {', '.join(dtypes.FLOATS)}."
        raise UsageError(f"'{dtype}' is no dtype to run a torch model in. {hint}")
    return name


def training_options(backward: bool, autocast: object, optimizer: Any, scaler: Any) -> TrainingOptions:
    from probes.backends.torch.dry_run import TrainingOptions

    if autocast and dtypes.canonical(autocast) not in dtypes.HALVES:
        raise UsageError(f"autocast must be float16 or bfloat16, and is {autocast!r}.")
    if optimizer is not None and (isinstance(optimizer, type) or not hasattr(optimizer, "param_groups")):
        raise UsageError(
            f"optimizer must be one that was made, such as AdamW(model.parameters()), and is {optimizer!r}."
        )
    if scaler is not None and (isinstance(scaler, type) or not hasattr(scaler, "get_scale")):
        raise UsageError(f"scaler must be one that was made, such as GradScaler(), and is {scaler!r}.")
    if not backward and (optimizer is not None or scaler is not None):
        raise UsageError("an optimizer and a scaler are checked only with backward=True.")
    scale = scaler.get_scale() if scaler is not None and scaler.is_enabled() else None
    inner = getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it
    return TrainingOptions(backward, dtypes.canonical(autocast) if autocast else None, inner, scale)


def device_name(device: object) -> str | None:
    """As in torch, a number is a GPU's."""
    if isinstance(device, int):
        return f"cuda:{device}"
    return None if device is None else str(device).strip().lower()


def device_findings(device: str) -> list[Finding]:
    """Why torch cannot use the device, if it cannot."""
    from probes.backends.torch import dry_run

    try:
        problem = dry_run.why_unavailable(device)
    except BackendError:
        known = TORCH.devices
        hint = suggestion(device, known, f"Known: {', '.join(known)}.")
        raise UsageError(f"torch knows no device '{device}'. {hint}") from None
    if not problem:
        return []
    with Session(Settings(jobs=1)) as session:
        return absence(session, TORCH.name, device, problem)


def dtype_for(backend: str, dtype: object) -> str | None:
    """None for the model's own."""
    spec = BACKENDS[backend]
    asked = dtypes.canonical(dtype) if dtype else None if "float32" in spec.dtypes else spec.dtypes[0]
    offered = [one for one in spec.dtypes if one in dtypes.FLOATS or (one == "int8" and spec.int8_quantizer())]
    if asked and asked not in offered:
        raise UsageError(f"{spec.title} takes no model in '{dtype}'. It takes {', '.join(offered)}.")
    return asked


def lacks_cuda() -> bool:
    from probes.backends.torch import dry_run

    return bool(dry_run.why_unavailable("cuda"))
