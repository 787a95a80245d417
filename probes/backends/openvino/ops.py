"""Run an op that OpenVINO read from ONNX or converted from torch."""

from __future__ import annotations

from typing import Any

import numpy as np

from probes import dtypes
from probes.api.backend import Execution
from probes.api.errors import stage
from probes.backends.openvino import runtime
from probes.case import Case
from probes.runtime import loading


def from_torch(case: Case) -> Any:
    loading.require("torch", "this op has no ONNX form, and the other route")
    from probes.backends.torch.expression import captured

    convert = runtime.torch_converter()
    # torch's own gaps in 16 bits are not OpenVINO's: trace in float32, and compile for the dtype.
    with stage("convert"):
        module, examples = captured(case, "float32" if case.dtype in dtypes.HALVES else None)
        shapes = [list(example.shape) for example in examples]
        return convert(module, example_input=examples, input=shapes)


class CompiledOp:
    def __init__(self, model: Any, case: Case, device: str) -> None:
        self._case, self._device = case, device
        self._compiled = runtime.compile_for(model, device, case.dtype)
        with stage("load"):
            self._request = self._compiled.create_infer_request()

    def run(self) -> list[np.ndarray]:
        with stage("run"):
            self._request.infer(list(self._case.feeds.values()))
            return [np.array(tensor.data) for tensor in self._request.output_tensors]

    def executed(self) -> Execution:
        if self._case.asked == "int4" and runtime.keeps_4_bits(self._compiled):
            return Execution()
        used = runtime.precisions(self._compiled, self._device, self._case.asked)
        if self._case.asked == "int8" and self._case.quantized:
            return Execution(None if used & {"int8", "uint8"} or not used else runtime.substitute("int8", used))
        return Execution(runtime.substitute(self._case.asked, used))
