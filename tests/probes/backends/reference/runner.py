"""Its models."""

from onnx.reference import ReferenceEvaluator


class Runner:
    def __init__(self, path, settings, outputs):
        self._evaluator, self._outputs = ReferenceEvaluator(path), outputs

    def __call__(self, inputs):
        return dict(zip(self._outputs, self._evaluator.run(None, inputs), strict=True))
