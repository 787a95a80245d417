"""Quantize an op with ``nncf.quantize``, calibrated on the inputs that it then runs on."""

from typing import Any

import nncf
from nncf.quantization.advanced_parameters import AdvancedQuantizationParameters, OverflowFix

from probes.api.backend import Device, PreparedOp
from probes.api.errors import stage
from probes.backends.nncf import BACKEND, UNUSED
from probes.backends.openvino import runtime
from probes.backends.openvino.library import OpenVinoLibrary
from probes.backends.openvino.ops import CompiledOp
from probes.case import Case
from probes.onnx_graph.expression import build
from probes.ops.record import INT4_BLOCK
from probes.runtime.loading import hidden


def quantize(case: Case, overflow_fix: bool = True) -> Any:
    """The overflow fix gives weights 7 bits, as ``WEIGHT_LEVELS`` does on the other backends."""
    model = runtime.read(build(Case(case.op, "float32", case.variant)))
    advanced = AdvancedQuantizationParameters(overflow_fix=OverflowFix.ENABLE) if overflow_fix else None
    with stage("convert"), hidden(UNUSED):
        return nncf.quantize(model, nncf.Dataset([case.feeds]), subset_size=1, advanced_parameters=advanced)


def compress_weights(case: Case) -> Any:
    model = runtime.read(build(Case(case.op, "float32")))
    with stage("convert"), hidden(UNUSED):
        mode = nncf.CompressWeightsMode.INT4_SYM
        return nncf.compress_weights(model, mode=mode, group_size=INT4_BLOCK, all_layers=True)


class NncfLibrary(OpenVinoLibrary):
    def examine(self, device: Device) -> Device:
        return super().examine(device)._replace(default_dtype="")

    def prepare(self, case: Case, device: str, timed: bool = False) -> PreparedOp:
        return CompiledOp(compress_weights(case) if case.asked == "int4" else quantize(case), case, device)


LIBRARY = NncfLibrary(BACKEND)
