"""PyTorch in eager mode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from probes import dtypes
from probes.api.backend import Backend, Device, RunnerOptions
from probes.api.faults import Fault
from probes.api.models import (
    MODULE,
    Generation,
    HubModel,
    ModelFunction,
    ModelSpec,
    RunnerSettings,
    Signature,
    Target,
    TensorSpec,
)
from probes.modes import MODES

if TYPE_CHECKING:
    from probes.api.behaviour import Behaviour, Frozen, Intermediates
    from probes.api.op_uses import OpUses
    from probes.api.recipes import Recipe, Tuner
    from probes.api.trials import Sample
    from probes.case import Case

#: The start of torch's warning that says why CUDA did not start.
CUDA_STARTUP = "CUDA initialization"


class Recording(NamedTuple):
    """What a pipeline gave one of its networks."""

    #: The file with all the arguments of the first call, and the .npz file of each call.
    arguments: str
    calls: list[str]


class Torch(Backend):
    name = title = module = "torch"
    rank = 1
    distributions = ("torch",)
    devices = ("cpu", "cuda", "mps", "xpu")
    variables = ("TORCH", "PYTORCH", "ATEN_", "CUDA", "CUDNN", "CUBLAS", "NVIDIA_", "HIP", "ROC", "HSA_", "MKL", "SYCL")
    import_seconds = {"torch": 1.3}
    cell_seconds = 0.001
    dtypes = dtypes.KNOWN
    modes = MODES
    op_forms = ("torch",)
    opens = (MODULE,)
    precisions = ("float32", "float16", "bfloat16")
    loads_pickles = True

    def reproducer(self, case: Case, device: str) -> str:
        from .script import script

        return script(case, device)

    def converters(self) -> Sequence[Recipe]:
        from .recipes import DynamoExport, ScriptedExport, TorchScriptExport

        return TorchScriptExport(), ScriptedExport(), DynamoExport()

    def savers(self) -> Sequence[Recipe]:
        from .recipes import SaveCode, SaveProgram, SaveTrace

        return SaveTrace(), SaveProgram(), SaveCode()

    def tuners(self) -> Sequence[Tuner]:
        from .recipes import CompileOnLoad

        return (CompileOnLoad(),)

    def settings(self, options: RunnerOptions) -> RunnerSettings:
        device, dtype, threads, inputs, original = options[:5]
        builder = {"function": original.function} if isinstance(original, ModelFunction) else {}
        names, compiled = [spec.name for spec in inputs], {"compile": True} if options.tuning else {}
        return {"device": device.name, "dtype": dtype, "threads": threads, "inputs": names, **builder, **compiled}

    def usage(self, path: str, device: Device, dtype: str, release: tuple[int, ...]) -> str:
        return f"model = model.to({device.name!r}, torch.{dtype}).eval()  # and its float inputs likewise"

    def signature(self, model: ModelSpec, example: str, every_axis: bool) -> Signature:
        from .models import signature

        return signature(model, example, every_axis)

    def ops_used(self, model: ModelSpec, call: str) -> list[str]:
        from .models import functions

        return functions(model, call)

    def scan(self, model: ModelSpec, target: Target, calls: Sequence[str]) -> list[Fault]:
        from .models import scan

        return scan(model, target.device, target.dtype, calls)

    def op_uses(self, model: ModelSpec, target: Target, calls: Sequence[str]) -> OpUses:
        """Run on the CPU, as if on the target's device."""
        from .models import op_uses

        return op_uses(model, target.device, target.dtype, calls)

    def observe(self, model: ModelSpec, call: str) -> Behaviour:
        from .behaviour import observe

        return observe(model, call)

    def frozen(self, model: ModelSpec, inputs: Sequence[TensorSpec], samples: Sequence[Sample]) -> Frozen:
        from .frozen import examine

        return examine(model, inputs, samples)

    def intermediates(self, model: ModelSpec, target: Target, call: str, folder: str) -> Intermediates:
        from .intermediates import of_model

        return of_model(model, target.device, target.dtype, call, folder)

    def components(self, model: HubModel) -> list[str]:
        """The names of a pipeline's networks. Any other model has none."""
        from .hub import components

        return components(model)

    def record(
        self, model: HubModel, parts: Sequence[str], prompt: str, seed: int, folder: str
    ) -> dict[str, Recording]:
        """Run a pipeline on one prompt, and record those of these networks that it uses."""
        from .pipelines import record

        return record(model, parts, prompt, seed, folder)

    def float32_bytes(self, model: HubModel) -> int:
        from .hub import float32_bytes

        return float32_bytes(model)

    def generation(self, model: HubModel) -> Generation | None:
        from .generation import describe

        return describe(model)

    def generate(self, model: HubModel, generation: Mapping[str, Any], threads: int, sample: Sample) -> None:
        """Writes the tokens that the model's own ``generate`` gives to the sample's ``expected``."""
        from .generation import generate

        generate(model, generation, threads, sample)

    def record_networks(
        self, model: HubModel, generation: Mapping[str, Any], typical: str, calibration: Sequence[str], folder: str
    ) -> list[dict[str, str]]:
        from .generation import record_calls

        return record_calls(model, generation, typical, calibration, folder)

    def save_pipeline(self, model: HubModel, networks: Sequence[str], folder: str) -> None:
        from .pipelines import save

        save(model, networks, folder)

    def thumbnails(self, paths: Sequence[str]) -> list[str]:
        from .pipelines import thumbnails

        return thumbnails(paths)

    def end_recording(self) -> None:
        from .pipelines import open_pipeline

        open_pipeline.cache_clear()


BACKEND = Torch()
