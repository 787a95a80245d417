"""Quantize an op with ``nncf.quantize``, calibrated on the inputs that it then runs on."""

from __future__ import annotations

from typing import Any

import nncf
from nncf.quantization.advanced_parameters import AdvancedQuantizationParameters, OverflowFix

from probes.backends.loading import hidden
from probes.backends.nncf import UNUSED
from probes.backends.openvino import runtime
from probes.backends.openvino.ops import Runner
from probes.case import Case
from probes.onnx_graph.expression import build
from probes.stages import stage


def quantize(case: Case, overflow_fix: bool = True) -> Any:
    """The overflow fix gives weights 7 bits, as ``WEIGHT_LEVELS`` does on the other backends."""
    model = runtime.read(build(Case(case.op, "float32", case.variant)))
    advanced = AdvancedQuantizationParameters(overflow_fix=OverflowFix.ENABLE) if overflow_fix else None
    with stage("convert"), hidden(UNUSED):
        return nncf.quantize(model, nncf.Dataset([case.feeds]), subset_size=1, advanced_parameters=advanced)


def prepare(case: Case, device: str, timed: bool = False) -> Runner:
    return Runner(quantize(case), case, device)
