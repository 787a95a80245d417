"""NNCF: quantize to int8, then run the result with OpenVINO."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from probes.api.backend import Backend
from probes.api.models import ONNX, OPENVINO_IR

if TYPE_CHECKING:
    from probes.api.recipes import Quantizer
    from probes.case import Case

#: NNCF imports it only to ask whether a model is of its kind.
UNUSED = ("onnx",)


class Nncf(Backend):
    name = module = "nncf"
    title = "NNCF"
    rank = 4
    distributions = ("nncf",)
    devices = ("cpu", "gpu", "npu")
    needs = ("openvino",)
    variables = ("NNCF",)
    environment = {"NNCF_CI": "1"}
    import_seconds = {"torch": 1.3, "openvino": 0.3, "nncf": 0.7}
    cell_seconds = 0.1
    shares_process_with = "openvino"
    dtypes = ("int8", "int4")
    op_forms = ("onnx",)
    only_quantized = True
    opens = (ONNX, OPENVINO_IR)
    precisions = ()

    def reproducer(self, case: Case, device: str) -> str:
        from .script import script

        return script(case, device)

    def quantizers(self) -> Sequence[Quantizer]:
        from .recipes import StaticInt8

        return (StaticInt8(),)


BACKEND = Nncf()
