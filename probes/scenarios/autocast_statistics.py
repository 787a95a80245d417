"""Calibrate with NNCF after a mixed-precision wrapper has replaced ``forward`` on the instance.

That hides the model from NNCF's tracing. Old releases raise, and new ones quietly insert fewer
quantizers, so the verdict comes from their count against a control.
"""

from __future__ import annotations

import os
from functools import lru_cache, wraps
from importlib import import_module
from typing import Any

from probes.api.errors import stage
from probes.api.outcome import Cell, Outcome, Status
from probes.backends.nncf import UNUSED
from probes.runtime import loading, scratch

loading.require("torch", "this scenario")

import torch  # noqa: E402

from probes.calibration.quantizers import quantizers_of  # noqa: E402


class TwoConvolutions(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = torch.nn.Conv2d(3, 4, 3)
        self.second = torch.nn.Conv2d(4, 4, 3)

    def forward(self, x: torch.Tensor) -> Any:
        return self.second(torch.relu(self.first(x)))


def _autocast(dtype: str) -> Any:
    """Before 2.2 torch has float16 autocast only for CUDA, so that is what wraps a model there."""
    device = "cpu" if dtype == "bfloat16" or torch.__version__ >= "2.2" else "cuda"
    return torch.autocast(device, dtype=getattr(torch, dtype))


def wrap_for_mixed_precision(model: torch.nn.Module, dtype: str) -> None:
    """What accelerate's ``prepare`` does to a model."""
    original = model.forward

    @wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with _autocast(dtype):
            return original(*args, **kwargs).float()

    model.forward = forward


def count_quantizers(model: torch.nn.Module) -> int:
    return len(quantizers_of(model.eval(), torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)))


@lru_cache(maxsize=None)
def _control() -> int:
    return count_quantizers(TwoConvolutions())


def run(cell: Cell) -> Outcome:
    os.environ["TORCH_EXTENSIONS_DIR"] = scratch.folder()
    # NNCF 2 dumps its graphs into the working folder.
    with scratch.as_working_folder(), stage("convert"), loading.hidden(UNUSED):
        import_module("nncf.torch")  # old releases must patch torch before the model is made
        control = _control()
        model = TwoConvolutions()
        wrap_for_mixed_precision(model, cell.dtype)
        if cell.variant == "restored":
            del model.forward
        count = count_quantizers(model)
    if count == control > 0:
        return Outcome(cell, Status.OK, message=f"{count} quantizers, as in the control")
    return Outcome(cell, Status.WRONG, "compare", f"no error, and {count} of {control} quantizers")
