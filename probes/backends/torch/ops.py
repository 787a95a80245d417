"""Run an op by calling it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import numpy as np
import torch

from probes import dtypes
from probes.api.backend import Execution
from probes.api.errors import stage
from probes.backends.torch.expression import Call, own_names, tensors_of
from probes.case import WEIGHT_LEVELS, Case, quantization_step
from probes.runtime.gpus import AMPERE

_FALLBACK = re.compile("fall back to run on the CPU|fallback from XPU to CPU")


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    return (tensor.float() if dtypes.canonical(tensor.dtype) in ("bfloat16", *dtypes.FLOAT8) else tensor).numpy()


@contextmanager
def sent_to_cpu(device: str) -> Iterator[list[str]]:
    """MPS and XPU only say by a warning that they sent an op to the CPU. The list has them once the block ends."""
    ops: list[str] = []
    if device == "cpu":
        yield ops
        return
    torch.set_warn_always(True)  # or only an op's first use would show
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield ops
    texts = [text for text in (str(warning.message) for warning in caught) if _FALLBACK.search(text)]
    ops += dict.fromkeys(next(iter(re.findall(r"\w+::\w+", text)), "an op") for text in texts)


def has_tfloat32(device: str) -> bool:
    """ROCm's cards are called cuda too, and have numbers of their own. torch leaves its TF32 off there."""
    return device == "cuda" and not torch.version.hip and torch.cuda.get_device_capability()[0] >= AMPERE


def _quantized(case: Case, name: str, tensor: torch.Tensor) -> torch.Tensor:
    values = case.inputs[name]
    if name in case.feeds:
        return torch.quantize_per_tensor(tensor, quantization_step(values), 128, torch.quint8)
    if values.ndim == 1:  # a bias stays float
        return tensor
    return torch.quantize_per_tensor(tensor, quantization_step(values, WEIGHT_LEVELS), 0, torch.qint8)


class EagerOp:
    def __init__(self, case: Case, device: str) -> None:
        self._tfloat32 = has_tfloat32(device)
        self._device, self._on_cpu = device, False
        self._call = Call(case.torch, **own_names(case))
        with stage("build"):
            self._tensors = tensors_of(case, device)
            if case.quantized:
                engines = torch.backends.quantized
                if engines.engine == "none" and "qnnpack" in engines.supported_engines:  # as on Apple silicon
                    engines.engine = "qnnpack"
                self._tensors = {name: _quantized(case, name, value) for name, value in self._tensors.items()}
                functional = import_module("torch.ao.nn.quantized.functional")
                self._call = Call(
                    case.op.torch_int8, QF=functional, scale=quantization_step(case.expected[0]), zero=128
                )

    def run(self) -> list[np.ndarray]:
        with stage("run"), torch.no_grad(), sent_to_cpu(self._device) as ops:
            outputs = [to_numpy(output) for output in self._call(self._tensors)]
        self._on_cpu = bool(ops)
        return outputs

    def executed(self) -> Execution:
        return Execution(on_cpu=self._on_cpu, tfloat32=self._tfloat32)
