"""Core ML: convert from torch anywhere, and predict on macOS."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from probes.api.backend import Backend, RunnerOptions
from probes.api.models import Format, RunnerSettings

if TYPE_CHECKING:
    from probes.api.recipes import Recipe
    from probes.case import Case

PACKAGE = Format("Core ML")
NO_NATIVE_PARTS = "coremltools lacks its native parts"


def stored_type(kind: str) -> str:
    """The dtype in which a model takes an input of this numpy kind."""
    return {"f": "float32", "b": "bool"}.get(kind, "int32")


def fed_type(kind: str) -> str:
    """The dtype in which it must be given: the converter makes a boolean input a float one."""
    return "int32" if kind in "iu" else "float32"


class CoreMl(Backend):
    name = "coreml"
    title = "Core ML"
    rank = 5
    module = "coremltools"
    distributions = ("coremltools",)
    needs = ("torch",)
    variables = ("COREML",)
    hidden_at_import = ("sklearn", "xgboost", "tensorflow", "transformers", "torchaudio")
    import_seconds = {"torch": 1.3, "coremltools": 1.5}
    cell_seconds = 0.025
    shares_process_with = "torch"
    dtypes = ("float32", "float16", "int32", "int8", "bool")
    op_forms = ("torch",)
    only_quantized = True
    opens = (PACKAGE,)
    precisions = ("float32", "float16")
    prefers_fixed_axes = True
    platform = "darwin"

    def reproducer(self, case: Case, device: str) -> str:
        from .script import script

        return script(case, device)

    def converters(self) -> Sequence[Recipe]:
        from .recipes import Convert

        return (Convert(),)

    def settings(self, options: RunnerOptions) -> RunnerSettings:
        """Core ML chooses its own threads."""
        return {"compute_units": "CPU_ONLY", "inputs": [spec.name for spec in options.inputs]}


BACKEND = CoreMl()
