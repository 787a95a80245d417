"""Rewrite an ONNX model so that it runs on a target."""

from dataclasses import dataclass
from importlib.util import find_spec

from doctor.evaluation.building import LocalRecipe
from doctor.evaluation.evaluator import Evaluator
from doctor.models.model import Model
from matrix.tempdir import TempDir
from probes.api.errors import BackendError
from probes.api.models import Target
from probes.api.outcome import Status
from probes.api.recipes import Artifact


@dataclass(frozen=True)
class Repair(LocalRecipe):
    """Mends what blocks the target. For a float16 target it also converts a float32 model, where that is safe."""

    target: Target
    #: The name for a file of weights, and where to write if not in the session's own folder.
    data_name: str = "model.onnx.data"
    drafts: TempDir | None = None

    def describe(self) -> str:
        return "" if self.target.dtype == "float16" else "repaired"

    def apply(self, evaluator: Evaluator, model: Model) -> Artifact:
        if not find_spec("onnx_ir"):
            raise BackendError(Status.UNAVAILABLE, "convert", "a repair needs onnx-ir, the `repair` extra")
        from doctor.strategies.repair.repairer import Repairer

        new_folder = self.drafts.subfolder if self.drafts else evaluator.session.workspace
        return Repairer(evaluator, self.target, new_folder, self.data_name).run(model)
