"""The smallest backend: ONNX's reference evaluator."""

from probes.api.backend import Backend
from probes.api.models import ONNX


class Reference(Backend):
    name = "reference"
    title = "ONNX's evaluator"
    module = "onnx"
    distributions = ("onnx",)
    dtypes = ("float32",)
    op_forms = ("onnx",)
    opens = (ONNX,)

    def reproducer(self, case, device):
        from probes.script_parts import around, model_lines

        run = "from onnx.reference import ReferenceEvaluator\noutputs = ReferenceEvaluator(model).run(None, inputs)"
        return around(f"{model_lines(case)}\n{run}", case, device, case.feeds)


BACKEND = Reference()
