"""Calibrate with NNCF after a mixed-precision wrapper has replaced ``forward`` on the instance.

That hides the model from NNCF's tracing. Old releases raise, and new ones quietly insert fewer
quantizers, so the verdict comes from their count against a control.
"""

from __future__ import annotations

from functools import lru_cache, wraps
from importlib import import_module
from typing import Any

import nncf

from probes.backends import loading
from probes.outcome import OK, WRONG, Cell, Outcome
from probes.stages import stage

loading.require("torch", "this scenario")

import torch  # noqa: E402


class TwoConvolutions(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = torch.nn.Conv2d(3, 4, 3)
        self.second = torch.nn.Conv2d(4, 4, 3)

    def forward(self, x: torch.Tensor) -> Any:
        return self.second(torch.relu(self.first(x)))


def wrap_for_mixed_precision(model: torch.nn.Module, dtype: str) -> None:
    """What accelerate's ``prepare`` does to a model."""
    original = model.forward

    @wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", dtype=getattr(torch, dtype)):
            return original(*args, **kwargs).float()

    model.forward = forward


def count_quantizers(model: torch.nn.Module) -> int:
    """Quantize, and count. Bias correction stays off: it runs the result, which compiles C++."""
    advanced = import_module("nncf.quantization.advanced_parameters").AdvancedQuantizationParameters
    data = nncf.Dataset([torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)], torch.clone)
    # Before 2.8 a torch model gets no bias correction, and the option is refused.
    refused = tuple(map(int, nncf.__version__.split(".")[:2])) < (2, 8)
    options = {} if refused else {"advanced_parameters": advanced(disable_bias_correction=True)}
    quantized = nncf.quantize(model.eval(), data, subset_size=1, **options)
    return sum(type(module).__name__.endswith("Quantizer") for module in quantized.modules())


@lru_cache(maxsize=None)
def _control() -> int:
    return count_quantizers(TwoConvolutions())


def run(cell: Cell) -> Outcome:
    with stage("convert"):
        import_module("nncf.torch")  # old releases must patch torch before the model is made
        control = _control()
        model = TwoConvolutions()
        wrap_for_mixed_precision(model, cell.dtype)
        if cell.variant == "restored":
            del model.forward
        count = count_quantizers(model)
    if count == control > 0:
        return Outcome(cell, OK, message=f"{count} quantizers, as in the control")
    return Outcome(cell, WRONG, "compare", f"NNCF raised no error and inserted {count} of the control's {control} quantizers")
