"""Its cells."""

from onnx.reference import ReferenceEvaluator

from probes.api.backend import Execution, Library
from probes.api.errors import stage
from probes.onnx_graph.expression import build

from . import BACKEND


class EvaluatedOp:
    def __init__(self, case):
        self._model, self._feeds = build(case), case.feeds

    def run(self):
        with stage("run"):
            return ReferenceEvaluator(self._model).run(None, self._feeds)

    def executed(self):
        return Execution()


class ReferenceLibrary(Library):
    def prepare(self, case, device, timed=False):
        return EvaluatedOp(case)


LIBRARY = ReferenceLibrary(BACKEND)
