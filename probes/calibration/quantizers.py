"""Have NNCF quantize a torch model on one item, without compiling anything."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

import nncf
from nncf.quantization.advanced_parameters import AdvancedQuantizationParameters


@contextmanager
def _uncompiled() -> Iterator[None]:
    """NNCF remembers that its extension did not build, and must try again when a script quantizes in earnest."""
    kernels = getattr(import_module("nncf.torch.quantization.extensions"), "QuantizedFunctionsCPU", None)
    loaded = mock.patch.dict(getattr(kernels, "__dict__", {}))
    with loaded, mock.patch("torch.utils.cpp_extension.load", side_effect=RuntimeError("not compiled")):
        yield


def quantizers_of(model: Any, item: Any) -> list[Any]:
    # Running a quantized model compiles C++ for half a minute. NNCF 3 runs it only to correct
    # biases. NNCF 2 always runs it, and uses plain torch if its extension does not build.
    advanced = (
        None if nncf.__version__.startswith("2.") else AdvancedQuantizationParameters(disable_bias_correction=True)
    )
    with _uncompiled():
        quantized = nncf.quantize(
            model, nncf.Dataset([item], copy.deepcopy), subset_size=1, advanced_parameters=advanced
        )
    return [module for module in quantized.modules() if type(module).__name__.endswith("Quantizer")]
